"""Recall@k and MAP@R, for blocks of queries at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .._console import progress
from .._data import Sample, classes_of, has_roles
from .._errors import KSPDError
from .neighbours import nearest

RECALL_AT = (1, 2, 4, 8)
_OFFICIAL_RANKS = (5, 10, 20, 30, 40, 50)  # Those of Market-1501 and In-Shop, for DATA with queries and a gallery.
KEPT_MATCHES = 4
_NEIGHBOURS_IN_A_BLOCK = 2**22


@dataclass(frozen=True)
class Reorder:
    """A new order for each query's first `depth` neighbours.

    `order` takes n queries' positions, and their neighbours' positions and cosines, (n, k), and orders each row.
    """

    depth: int
    order: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Ranking:
    """The metrics, and each query's first matches as positions in the gallery, (queries, KEPT_MATCHES).

    A match that is missing is -1, as are all those of a query that was not counted.

    Attributes:
        outcomes: Each metric's value for each query, or NaN for one that was not counted.
    """

    metrics: dict[str, float]
    matches: np.ndarray
    outcomes: dict[str, np.ndarray]


def _scene(sample: Sample) -> object:
    """A query does not search the gallery's images that share this with it. Without a scene, that is its own file."""
    return sample.scene or sample.path


def count_positives(queries: Sequence[Sample], gallery: Sequence[Sample]) -> np.ndarray:
    """For each query, the images of its class that it searches."""
    sizes, own = Counter(s.label for s in gallery), Counter((_scene(s), s.label) for s in gallery)
    return np.array([sizes[query.label] - own[_scene(query), query.label] for query in queries], int)


def can_rank(queries: Sequence[Sample], gallery: Sequence[Sample]) -> bool:
    return len(classes_of(gallery)) > 1 and bool(count_positives(queries, gallery).any())


def require_positives(queries: Sequence[Sample], gallery: Sequence[Sample]) -> np.ndarray:
    """Returns what `count_positives` does."""
    if not (positives := count_positives(queries, gallery)).any():
        raise KSPDError(
            "No query has another readable image of its class in the gallery, so there is nothing to retrieve. "
            "Give classes with two images or more, under the same names in the queries and the gallery."
        )
    if len(classes_of(gallery)) < 2:
        raise KSPDError(f"The gallery's only class is {gallery[0].label!r}, so no match could be wrong. Add others.")
    return positives


def _blocks(depths: np.ndarray, unsearched: np.ndarray) -> Iterator[np.ndarray]:
    """The positions of the queries whose depth is not 0, in blocks that need about as many neighbours.

    So one large class makes only its own queries search deep. A block's queries leave out equally many images.
    """
    (counted,) = np.nonzero(depths)
    kinds = np.ceil(np.log2(depths[counted])) + 64 * unsearched[counted]
    for kind in np.unique(kinds):
        members = counted[kinds == kind]
        size = max(1, _NEIGHBOURS_IN_A_BLOCK // depths[members].max())
        yield from np.split(members, range(size, len(members), size))


def _outcomes(hits: np.ndarray, positives: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Each metric for each query of a block. `hits` says for each query and rank whether the class is right."""

    def average_precision(counted: np.ndarray) -> np.ndarray:
        queries, ranks = np.nonzero(counted)
        so_far = np.arange(1, len(queries) + 1) - np.searchsorted(queries, queries)  # A query's hits up to this one.
        return np.bincount(queries, so_far / (ranks + 1), len(hits)) / positives

    def outcome(name: str) -> np.ndarray:
        if name == "map":
            return average_precision(hits)
        if name == "map@r":
            return average_precision(hits & (np.arange(hits.shape[1]) < positives[:, None]))
        return np.asarray(hits[:, : int(name.removeprefix("recall@"))].any(1))

    return np.stack(list(map(outcome, names)))


def _numbered(queries: Iterable[object], gallery: Iterable[object]) -> tuple[np.ndarray, np.ndarray]:
    """A number for each value, the same for equal ones."""
    numbers: dict[object, int] = {}
    held, asked = (np.array([numbers.setdefault(x, len(numbers)) for x in values]) for values in (gallery, queries))
    return asked, held


def rank(
    queries: Sequence[Sample],
    query_vectors: np.ndarray,
    gallery: Sequence[Sample],
    gallery_vectors: np.ndarray,
    reorder: Reorder | None = None,
    device: torch.device | None = None,
) -> Ranking:
    """A query does not search its own file or scene. One with no positive in the gallery is not counted.

    Recall@k is the share of queries with a positive among the first k. For a query with R positives,
    MAP@R is the mean over the first R ranks of the precision there, or 0 where that rank is no positive.
    Queries that have scenes also get `map`, the mean precision at the positives of the whole ranking.
    """
    positives = require_positives(queries, gallery)
    asked, held = _numbered((s.label for s in queries), (s.label for s in gallery))
    own_scenes, scenes = _numbered(map(_scene, queries), map(_scene, gallery))
    unsearched = np.bincount(scenes, minlength=own_scenes.max() + 1)[own_scenes]
    ranks = sorted({*RECALL_AT, *(_OFFICIAL_RANKS if has_roles(queries) else ())})
    ranks_all = any(query.scene for query in queries)
    names = [*(f"recall@{k}" for k in ranks), "map@r", *(["map"] if ranks_all else [])]
    least = len(gallery) if ranks_all else max(ranks[-1], reorder.depth if reorder else 0)
    depths = np.where(positives, np.maximum(positives, least), 0)

    values, matches = np.full((len(names), len(queries)), np.nan), np.full((len(queries), KEPT_MATCHES), -1)
    for block in progress(list(_blocks(depths, unsearched)), "Ranking"):
        depth, spare = int(depths[block].max()), int(unsearched[block[0]])
        cosines, found = nearest(query_vectors[block], gallery_vectors, depth + spare, device)
        if spare:  # Among many equal images a query may not find itself, and then loses its last match.
            kept = np.argsort(scenes[found] == own_scenes[block, None], axis=1, kind="stable")[:, :-spare]
            cosines, found = np.take_along_axis(cosines, kept, 1), np.take_along_axis(found, kept, 1)
        if reorder is not None:
            first = found[:, : reorder.depth]
            first[:] = np.take_along_axis(first, reorder.order(block, first, cosines[:, : reorder.depth]), 1)
        values[:, block] = _outcomes(held[found] == asked[block, None], positives[block], names)
        matches[block, : found.shape[1]] = found[:, :KEPT_MATCHES]

    outcomes = dict(zip(names, values, strict=True))
    metrics = {name: float(np.nanmean(each)) for name, each in outcomes.items()}
    return Ranking(metrics | {"queries": int(np.count_nonzero(positives))}, matches, outcomes)


def retrieval_metrics(
    queries: Sequence[Sample],
    query_vectors: np.ndarray,
    gallery: Sequence[Sample],
    gallery_vectors: np.ndarray,
    reorder: Reorder | None = None,
    device: torch.device | None = None,
) -> dict[str, float]:
    """The metrics of `rank`."""
    return rank(queries, query_vectors, gallery, gallery_vectors, reorder, device).metrics
