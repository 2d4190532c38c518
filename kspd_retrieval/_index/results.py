"""What a query returns."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

_VOTERS = 10
_TEMPERATURE = 0.1


@dataclass(frozen=True)
class Match:
    """One stored image.

    Attributes:
        id: From the table's `id` column, or made by the index. It stays while the image is in the index.
        score: The cosine between the two embeddings.
        meta: The table's other columns.
        rerank_score: What a re-ranker ordered the matches by.
    """

    id: str
    path: str
    score: float
    label: str | None
    meta: Mapping[str, str]
    rerank_score: float | None = None


@dataclass(frozen=True)
class Result:
    """The matches, best first, and the label that the first ten vote for, the nearer with more weight.

    Attributes:
        confidence: That label's share of the votes, which is not a calibrated probability.
    """

    matches: list[Match]
    label: str | None
    confidence: float

    @classmethod
    def of(cls, matches: list[Match]) -> Self:
        votes: dict[str, float] = defaultdict(float)
        for match in matches[:_VOTERS]:
            if match.label is not None:
                score = match.score if match.rerank_score is None else match.rerank_score
                votes[match.label] += math.exp(score / _TEMPERATURE)
        if not votes:
            return cls(matches, None, 0.0)
        label = max(votes, key=votes.__getitem__)
        return cls(matches, label, votes[label] / sum(votes.values()))
