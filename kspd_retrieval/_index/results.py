"""What an index returns."""

import gc
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise, repeat
from typing import Any

import numpy as np

from .._files import BOX_MARK, PixelBox, box_of, file_of
from .._matching import Alignment
from .._recognition import Calibration, Shortlist
from .store import Found

CANDIDATES = 5  # How many classes a result lists.
_LEAST_SHOWN = 0.03  # Less support than this comes from a wrong alignment as often as from a right one.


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


@dataclass(frozen=True)
class Candidate:
    """A class that a query may show.

    Attributes:
        label: The class.
        probability: The probability that the query shows it.
        meta: Its columns.

    Example:
        >>> index.query("query.jpg").candidates[0].label
        'Pink-Lady'
    """

    label: str
    probability: float
    meta: Mapping[str, str] = field(default_factory=dict)


Point = tuple[float, float]


@dataclass(frozen=True)
class Sighting:
    """Where keypoints found an image of the index in a query. A point is (x, y).

    Attributes:
        id: The image's id.
        support: How much of its object looks the same in the query, from 0 to 1. A good photograph gets about 0.5.
        outline: The object's four corners, in pixels of the upright query. They may lie outside it. The object
            of an image without a plain background is the whole image.
        points: The keypoints that match, in the same pixels.
        stored_points: Their partners in the image, as fractions of its width and height.

    Example:
        >>> if sighting := index.query("query.jpg").sighting:
        ...     top_left, top_right, bottom_right, bottom_left = sighting.outline
    """

    id: str
    support: float
    outline: Sequence[Point]
    points: Sequence[Point]
    stored_points: Sequence[Point]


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
        box: Where keypoints found `label` in the query, as (left, top, right, bottom) in pixels, or None.
        sighting: The outline and the matched points behind `box`, or None.
        meta: The columns of the class `label`, from `Index.set_classes`.

    Example:
        >>> result = index.query("query.jpg")
        >>> answer = result.label if result.known else "not one of ours"
    """

    matches: list[Match]
    label: str | None
    confidence: float
    probability: float
    known: bool
    candidates: Sequence[Candidate]
    box: PixelBox | None = None
    sighting: Sighting | None = None
    meta: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Changes:
    """What `Index.add` did, or with `dry_run` would do. Its docstring explains the fields."""

    added: int = 0
    updated: int = 0
    removed: int = 0
    kept: int = 0
    conflicts: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    planned: list[str] = field(default_factory=list, repr=False)


@contextmanager
def _collecting_later() -> Iterator[None]:
    """Thousands of new objects set off the garbage collector again and again, for several times what they cost."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collecting_later()
def matches_of(found: Found) -> list[list[Match]]:
    exists = found.scores > -np.inf
    scores, ids, paths, labels, metas = (array[exists].tolist() for array in found)
    others: list[Iterable[PixelBox | None]] = []
    if BOX_MARK in "".join(paths):  # One test for all paths is quicker, and most have no box.
        others = [repeat(None), list(map(box_of, paths))]
        paths = [str(file_of(path)) for path in paths]
    return _for_each_query(_many(Match, ids, paths, scores, labels, metas, *others), exists)


@_collecting_later()
def results_of(matches: list[list[Match]], shortlist: Shortlist, calibration: Calibration) -> list[Result]:
    probabilities = calibration.rule.probabilities(shortlist)
    is_class = np.isfinite(shortlist.scores[:, :CANDIDATES])
    labels, chances = (array[:, :CANDIDATES][is_class].tolist() for array in (shortlist.labels, probabilities))
    candidates = _for_each_query(_many(Candidate, labels, chances, [{} for _ in labels]), is_class)
    best = probabilities[:, 0]
    confidences = best / probabilities.sum(1).clip(np.finfo(float).tiny)
    answers = shortlist.labels[:, 0], confidences, best, best >= calibration.threshold
    rest: tuple[Iterable[object], ...] = repeat(None), repeat(None), [{} for _ in matches]
    return _many(Result, matches, *(array.tolist() for array in answers), candidates, *rest)


def with_columns(results: list[Result], columns: Mapping[str, Mapping[str, str]]) -> list[Result]:
    for result in results if columns else ():
        for each in (result, *result.candidates):
            each.meta.update(columns.get(str(each.label), ()))  # type: ignore[attr-defined]
    return results


def with_sighting(result: Result, id: str, found: Alignment) -> Result:
    if found.support < _LEAST_SHOWN:
        return result
    outline, points, stored = (
        [(x, y) for x, y in array.astype(float).round(digits).tolist()]
        for array, digits in ((found.outline, 1), (found.points, 1), (found.stored_points, 4))
    )
    return replace(result, box=found.box, sighting=Sighting(id, found.support, outline, points, stored))


def _for_each_query(values: list[Any], exists: np.ndarray) -> list[list[Any]]:
    """Split the values of the true cells of `exists`, (queries, k), into a list for each query."""
    return [values[start:end] for start, end in pairwise([0, *exists.sum(1).cumsum().tolist()])]


def _many(kind: Any, first_column: Sequence[object], *columns: Iterable[object]) -> list[Any]:
    """Do `map(kind, first_column, *columns)` with no Python call for each, which would cost as much as FAISS does."""
    made = list(map(object.__new__, repeat(kind, len(first_column))))
    for each, column in zip(fields(kind), [first_column, *columns], strict=False):  # The rest have defaults.
        deque(map(object.__setattr__, made, repeat(each.name), column), 0)
    return made
