"""Searches an index as it is now: its snapshot, less the images that changed since, plus their present state."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from ..._search.neighbours import Nearest, best_of_each_group, merge, no_neighbours, scan
from ..records import Filter
from ..store import Found, Hits
from .database import Database, Homes
from .snapshot import IMAGES, OWN_COPY, Segment, Snapshot

EXACT_UP_TO = 10_000  # If no more images than this pass a filter, they are all compared with the query.
_FILTERS_KEPT = 16
_HARDLY_CHANGED = 0.999  # A share of the snapshot's images.
# A search for the nearest labels asks FAISS for this many images for each label, and then for this many times more.
_DEPTH_GROWTH = 4
_MAX_DEPTH = 4096
_CANDIDATES_AT_ONCE = 2**20


@dataclass(frozen=True)
class Searcher:
    """It never changes, so any thread may use it. The positions of `recent` follow those of the snapshot.

    Attributes:
        name: The snapshot's name, or None if the index has none.
        revision: The revision of the database that it has caught up with.
        recent: The images that were written after the snapshot. They are always compared with the query.
        is_current: For each position, whether that is still the state of its image.
    """

    name: str | None
    snapshot: Snapshot | None
    revision: int
    recent: Segment
    recent_vectors: np.ndarray
    is_current: np.ndarray
    _masks: dict[Filter, np.ndarray] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, name: str | None, snapshot: Snapshot | None, revision: int, dim: int) -> Self:
        is_current = np.ones(len(snapshot.segment.rows) if snapshot else 0, bool)
        return cls(name, snapshot, revision, Segment.of([]), np.empty((0, dim), np.float32), is_current)

    def caught_up(self, database: Database) -> Self:
        """Return a searcher for this transaction, which must not be older than `revision`."""
        if database.settings["revision"] == self.revision:
            return self
        changed = "SELECT row FROM changes WHERE revision > ?"
        images = database.sql.execute(f"{IMAGES} AND row IN ({changed})", [self.revision]).fetchall()
        rows = np.concatenate([segment.rows for segment in self._segments])
        is_current = self.is_current & ~np.isin(rows, database.rows(changed, self.revision))
        return replace(
            self,
            revision=database.settings["revision"],
            recent=Segment.joined([self.recent, Segment.of(images)]),
            recent_vectors=np.concatenate([self.recent_vectors, database.as_vectors([image[-1] for image in images])]),
            is_current=np.concatenate([is_current, np.ones(len(images), bool)]),
        )

    @property
    def _segments(self) -> list[Segment]:
        return [self.snapshot.segment, self.recent] if self.snapshot else [self.recent]

    @cached_property
    def _groups(self) -> np.ndarray:
        """The group of each position, and then a group for the position -1."""
        return np.concatenate([*(segment.groups for segment in self._segments), [0]])

    def _allowed(self, only: Filter) -> np.ndarray:
        if not only:
            return self.is_current
        if (allowed := self._masks.get(only)) is None:
            allowed = self.is_current & np.concatenate([segment.passing(only) for segment in self._segments])
            if len(self._masks) >= _FILTERS_KEPT:
                self._masks.clear()
            self._masks[only] = allowed
        return allowed

    def search(self, queries: np.ndarray, k: int, only: Filter, labels: int, homes: Homes, pictures: Path) -> Hits:
        """See `Store.search`. `pictures` is the folder of the index's own copies."""
        allowed = self._allowed(only)
        first_recent = len(allowed) - len(self.recent.rows)
        parts: list[tuple[Nearest, ...]] = []
        is_exact = True
        if self.snapshot:
            parts, is_exact = _search_snapshot(self.snapshot, queries, k, labels, allowed[:first_recent], bool(only))
        if allowed[first_recent:].any() or not parts:
            found = scan(queries, self.recent_vectors, allowed[first_recent:], k, self.recent.classes, labels)
            parts.append(tuple((scores, np.where(at < 0, -1, at + first_recent)) for scores, at in found))

        nearest, best_of_labels = parts[0]
        if len(parts) > 1:
            nearest = merge([part[0] for part in parts], k)
            candidates = merge([part[1] for part in parts], len(parts) * labels)
            best_of_labels = best_of_each_group(candidates, self._groups[candidates[1]], labels)
        return Hits(self._found(nearest, homes, pictures), self._found(best_of_labels, homes, pictures), is_exact)

    def _found(self, neighbours: Nearest, homes: Homes, pictures: Path) -> Found:
        scores, positions = neighbours
        found = Found.nothing(*positions.shape)
        start = 0
        for segment in self._segments:
            is_here = (start <= positions) & (positions < start + len(segment.rows))
            ids, paths, home_of, labels, metas = segment.look_up(positions[is_here] - start)
            if set(home_of) != {homes.now}:
                paths = [
                    str(pictures / path) if home == OWN_COPY else homes.locate(path, home)
                    for path, home in zip(paths, home_of, strict=True)
                ]
            objects = (np.fromiter(values, object, len(ids)) for values in (ids, paths, labels, metas))
            found.put(is_here, (scores[is_here].clip(-1, 1), *objects))
            start += len(segment.rows)
        return found


def _search_snapshot(
    snapshot: Snapshot, queries: np.ndarray, k: int, labels: int, allowed: np.ndarray, is_filtered: bool
) -> tuple[list[tuple[Nearest, ...]], bool]:
    """Return pairs of the nearest images and the best of each label, to be merged, and if they are exact."""
    index = snapshot.faiss_index
    classes = snapshot.segment.classes if labels else None
    is_narrowed = not allowed.all()
    # An exhaustive FAISS index is far slower through a selector than a scan is.
    is_scanned = (not index.tuning.width and not index.is_on_gpu) or np.count_nonzero(allowed) <= EXACT_UP_TO
    if (is_narrowed and is_scanned) or (labels and index.is_exact):
        return [scan(queries, index.vectors, allowed, k, classes, labels)], True

    nearest = _nearest(snapshot, queries, k, allowed, is_filtered)
    parts: list[tuple[Nearest, ...]] = [(nearest, _best_of_labels(snapshot, queries, labels, allowed, nearest))]
    if len(snapshot.left_out):
        is_left_out = np.zeros(len(allowed), bool)
        is_left_out[snapshot.left_out] = True
        parts.append(scan(queries, index.vectors, allowed & is_left_out, k, classes, labels))
    return parts, index.is_exact


def _nearest(snapshot: Snapshot, queries: np.ndarray, k: int, allowed: np.ndarray, is_filtered: bool) -> Nearest:
    """Try up to three ways, the quickest first. Each gets the queries for which the one before found too few."""
    index, share = snapshot.faiss_index, np.count_nonzero(allowed) / len(allowed)
    if len(snapshot.left_out):
        allowed = allowed.copy()
        allowed[snapshot.left_out] = False
    k = min(k, int(np.count_nonzero(allowed)))
    scores, positions = np.full((len(queries), k), -np.inf, np.float32), np.full((len(queries), k), -1)

    # Fetch more than k, and drop what is not allowed.
    depth = k * max(1, index.tuning.refine)
    skips = index.can_skip and not is_filtered
    if share == 1:
        scores, positions = index.search(queries, k)
    elif (not skips or share > _HARDLY_CHANGED or index.is_on_gpu) and 2 * depth / share <= _MAX_DEPTH:
        found_scores, found = index.candidates(queries, round(2 * depth / share), None, max(1, 0.5 / share))
        kept = merge([(found_scores, np.where(allowed[found], found, -1))], depth)
        scores, positions = index.refined(queries, kept, k)
    # Let FAISS pass over the removed images. Under a filter that is not good enough: if few of the images near a
    # query pass, FAISS misses many of those further away.
    if skips and share < 1 and len(short := np.flatnonzero((positions < 0).any(1))):
        scores[short], positions[short] = index.search(queries[short], k, allowed)
    if len(short := np.flatnonzero((positions < 0).any(1))):
        (scores[short], positions[short]), _ = scan(queries[short], index.vectors, allowed, k)
    return scores, positions


def _best_of_labels(
    snapshot: Snapshot, queries: np.ndarray, labels: int, allowed: np.ndarray, nearest: Nearest
) -> Nearest:
    """Search deeper and wider, until each query has met enough labels."""
    if not labels:
        return no_neighbours(len(queries))
    index, classes = snapshot.faiss_index, snapshot.segment.classes
    sizes = np.bincount(classes, allowed)
    labels = min(labels, int(np.count_nonzero(sizes)))
    is_large = np.append(sizes > _MAX_DEPTH / labels, False)  # The last is for the position -1.
    scores, positions = best_of_each_group(nearest, classes[nearest[1]], labels)
    depth = labels * max(_DEPTH_GROWTH, int(np.median(sizes[sizes > 0])) // _DEPTH_GROWTH)
    while depth <= _MAX_DEPTH and sizes.sum() > EXACT_UP_TO and len(short := np.flatnonzero(positions[:, -1] < 0)):
        # A large class fills any depth. The queries that have met the same large classes go on without them.
        met = np.where(positions[short] < 0, -1, classes[positions[short]])
        if not index.can_skip:  # Then those queries are left for the scan.
            goes_on = ~is_large[met].any(1)
            short, met = short[goes_on], met[goes_on]
        large_met, kinds = np.unique(np.sort(np.where(is_large[met], met, -1)), axis=0, return_inverse=True)
        for kind, excluded in enumerate(large_met):
            rest, same = allowed & ~np.isin(classes, excluded[excluded >= 0]), short[kinds == kind]
            for batch in np.array_split(same, 1 + len(same) * depth // _CANDIDATES_AT_ONCE):
                more = index.candidates(queries[batch], depth, None if rest.all() else rest, (depth / labels) ** 0.5)
                more = index.refined(queries[batch], best_of_each_group(more, classes[more[1]], 2 * labels), 2 * labels)
                both = merge([(scores[batch], positions[batch]), more], 3 * labels)
                scores[batch], positions[batch] = best_of_each_group(both, classes[both[1]], labels)
        depth *= _DEPTH_GROWTH
    if len(short := np.flatnonzero(positions[:, -1] < 0)):
        _, (scores[short], positions[short]) = scan(queries[short], index.vectors, allowed, 0, classes, labels)
    return scores, positions
