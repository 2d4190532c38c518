"""What a query returns."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import repeat
from pathlib import Path
from typing import Any, Self

from .._files import PixelBox, with_box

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
        box: The part of the file that was embedded, if a table gave one: left, top, right and bottom.
    """

    id: str
    path: str
    score: float
    label: str | None
    meta: Mapping[str, str]
    rerank_score: float | None = None
    box: PixelBox | None = None

    @property
    def _picture(self) -> Path:
        """The path with its box, as the package's own readers take it."""
        return with_box(Path(self.path), self.box)


@dataclass(frozen=True)
class Candidate:
    """A class that the query may show, and the probability that it does."""

    label: str
    probability: float


@dataclass(frozen=True)
class Result:
    """The nearest images, best first, and the class that the query shows.

    Attributes:
        label: The best class, whatever `k` is. It is None if no image that was searched has a label.
        confidence: That class's share among the index's classes, from 0 to 1. It takes for granted that one is right.
        probability: How often such an answer is right, counting the queries that show none of the classes.
        known: False means "none of my classes, or too unsure to say". `Index.calibrate` sets how sure it must be.
        candidates: Up to five classes, the best first.
    """

    matches: list[Match]
    label: str | None
    confidence: float
    probability: float = 0.0
    known: bool = False
    candidates: Sequence[Candidate] = ()

    @classmethod
    def of(cls, matches: list[Match]) -> Self:
        """A result for matches of your own, named by a vote of the first ones. It has no `probability`."""
        votes: dict[str, float] = defaultdict(float)
        for match in matches[:_VOTERS]:
            if match.label is not None:
                score = match.score if match.rerank_score is None else match.rerank_score
                votes[match.label] += math.exp(score / _TEMPERATURE)
        if not votes:
            return cls(matches, None, 0.0)
        label = max(votes, key=votes.__getitem__)
        return cls(matches, label, votes[label] / sum(votes.values()))


def many(kind: Any, *columns: Iterable[object], count: int) -> list[Any]:
    """`count` instances of a dataclass, from a column for each of its fields.

    It is `map(kind, *columns)` with no Python call for each, which would cost a search as much as FAISS does.
    """
    made = list(map(object.__new__, repeat(kind, count)))
    for field, column in zip(fields(kind), columns, strict=True):
        deque(map(object.__setattr__, made, repeat(field.name), column), 0)
    return made
