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
    """One image of an index, as a query finds it.

    Attributes:
        id: The image's id. It comes from a table's `id` column, or else the index makes it up.
        path: The image's file.
        score: The cosine similarity between the query's embedding and this image's.
        label: The image's class, or None.
        meta: The image's other columns, from its table or from `Index.add_image`.
        rerank_score: The score by which a re-ranker ordered the matches, or None.
        box: The part of the file that was embedded, as (left, top, right, bottom), or None.

    Example:
        >>> best = index.query("photos/train/Pink-Lady/1.jpg").matches[0]
        >>> best.label, round(best.score, 3)
        ('Pink-Lady', 1.0)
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
    """A class that a query may show.

    Attributes:
        label: The class.
        probability: The probability that the query shows it.

    Example:
        >>> index.query("query.jpg").candidates[0].label
        'Pink-Lady'
    """

    label: str
    probability: float


@dataclass(frozen=True)
class Result:
    """The answer to one query: its nearest images, and the class that it shows.

    Attributes:
        matches: The nearest images, best first.
        label: The best class. It does not depend on `k`. It is None if no searched image has a label.
        confidence: The probability of `label`, assuming that the query shows one of the index's classes.
        probability: The probability of `label`, without that assumption. Use this one.
        known: Whether `probability` is high enough to trust `label`. `Index.calibrate` sets the threshold.
        candidates: Up to five classes, best first.

    Example:
        >>> result = index.query("query.jpg")
        >>> answer = result.label if result.known else "not one of ours"
    """

    matches: list[Match]
    label: str | None
    confidence: float
    probability: float = 0.0
    known: bool = False
    candidates: Sequence[Candidate] = ()

    @classmethod
    def of(cls, matches: list[Match]) -> Self:
        """Make a result from your own list of matches. The first ten vote for its label.

        Args:
            matches: The matches, best first.

        Returns:
            A result with a `label` and a `confidence`. Its `probability` is 0, and `known` is False.

        Example:
            >>> kr.Result.of(index.query("query.jpg", label="Royal-Gala").matches).label
            'Royal-Gala'
        """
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
