"""Searches an index as it is now: its snapshot, plus later additions, minus later removals."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Self

import numpy as np
import torch

from ..._files import BOX_MARK, PixelBox, box_of, file_of
from ..._search.neighbours import Found, merge, nearest, scan
from ..gallery import Ranking
from ..results import Match, many
from .catalogue import FolderCatalogue, locate
from .snapshot import Snapshot, SnapshotInfo

# A search's depth is how many candidates it fetches for each query. Past `_MAX_DEPTH`, one exact
# scan of the catalogue is cheaper than asking FAISS again.
_MAX_DEPTH = 4096
_DEPTH_GROWTH = 4
_CANDIDATES_AT_ONCE = 2**18


@dataclass(frozen=True)
class Searcher:
    """A loaded snapshot, with the changes since it was written. It is immutable and thread-safe.

    Attributes:
        model: The name of the model that the vectors come from.
        added_rows: The rows that were added after the snapshot, (n,). Some may have been removed.
        added_vectors: Their vectors, (n, dim), which are searched exactly.
        last_row: The newest row that the snapshot and `added_rows` cover.
        touched: The snapshot's rows for which its mirror is out of date.
        revision: The catalogue's revision when `touched` was read.
    """

    model: str
    snapshot: Snapshot | None
    added_rows: np.ndarray
    added_vectors: np.ndarray
    last_row: int
    touched: np.ndarray
    revision: object = None

    @classmethod
    def of(cls, catalogue: FolderCatalogue, earlier: Self | None, device: torch.device) -> Self:
        """Return a searcher for this transaction. It reuses what `earlier` has already loaded."""
        settings = catalogue.settings
        info = SnapshotInfo(**settings.snapshot) if settings.snapshot else None
        if earlier is None or not earlier._has_snapshot(info, settings.model):
            snapshot = Snapshot.load(catalogue, info, device) if info else None
            searcher = cls._without_changes(catalogue, snapshot)
        elif earlier.last_row > settings.last_row:
            # `earlier` is from a later transaction. Its additions may lack rows that were removed
            # by then, and that still exist in this one.
            searcher = cls._without_changes(catalogue, earlier.snapshot)
        else:
            searcher = earlier

        if searcher.last_row < settings.last_row:
            searcher = searcher._with_new_rows(catalogue)
        has_mirror = searcher.snapshot and searcher.snapshot.mirror
        if has_mirror and searcher.revision != catalogue.revision:
            searcher = replace(searcher, touched=catalogue.touched(), revision=catalogue.revision)
        return searcher

    @classmethod
    def _without_changes(cls, catalogue: FolderCatalogue, snapshot: Snapshot | None) -> Self:
        return cls(
            model=catalogue.settings.model,
            snapshot=snapshot,
            added_rows=np.empty(0, np.int64),
            added_vectors=np.empty((0, catalogue.settings.dim), np.float32),
            last_row=snapshot.info.last_row if snapshot else 0,
            touched=np.empty(0, np.int64),
        )

    def _has_snapshot(self, info: SnapshotInfo | None, model: str) -> bool:
        own_info = self.snapshot.info if self.snapshot else None
        return self.model == model and own_info == info

    def _with_new_rows(self, catalogue: FolderCatalogue) -> Self:
        rows = [self.added_rows]
        vectors = [self.added_vectors]
        for chunk_rows, chunk_vectors in catalogue.all_vectors(after=self.last_row):
            rows.append(chunk_rows)
            vectors.append(chunk_vectors)
        return replace(
            self,
            added_rows=np.concatenate(rows),
            added_vectors=np.concatenate(vectors),
            last_row=catalogue.settings.last_row,
        )

    @property
    def is_exact(self) -> bool:
        """Whether a search with a larger k is sure to begin with the same matches."""
        if self.snapshot is None:
            return True
        return not self.snapshot.info.parameters and not self.snapshot.info.refine

    def search(
        self,
        catalogue: FolderCatalogue,
        queries: np.ndarray,
        k: int,
        among: np.ndarray | None = None,
        one_per_label: bool = False,
        left_out: np.ndarray | None = None,
    ) -> list[Ranking]:
        """Return each query's `k` best matches. See `Gallery.search`.

        A candidate is dropped if it has been removed, is left out, or repeats a label. So a query
        may get too few matches. It is then searched again with a greater depth.

        Args:
            among: The only rows that may match. They are searched exactly.
        """
        count = catalogue.settings.count
        rankings = [Ranking([], [])] * len(queries)
        wanted = min(k, count if among is None else len(among))
        if not wanted:
            return rankings

        first_depth = wanted if left_out is None else wanted + 1
        depth = first_depth
        scan_exactly = among is not None
        unfinished = list(range(len(queries)))
        while unfinished:
            saw_every_row = False
            batch_size = max(1, _CANDIDATES_AT_ONCE // depth)
            for start in range(0, len(unfinished), batch_size):
                batch = unfinished[start : start + batch_size]
                if scan_exactly:
                    scores, rows = scan(queries[batch], catalogue.all_vectors(among=among), depth)
                    saw_every_row = rows.shape[1] < depth
                else:
                    scores, rows = self._candidates(catalogue, queries[batch], depth)
                if left_out is not None:
                    rows = np.where(rows == left_out[batch, None], -1, rows)
                found = self._rankings(catalogue, scores, rows, wanted, one_per_label)
                for query, ranking in zip(batch, found, strict=True):
                    rankings[query] = ranking
            if saw_every_row:
                break

            if one_per_label and depth == first_depth:
                # No depth can find more than one match for each label and each unlabelled image.
                counts = catalogue.count_labels(among)
                wanted = min(wanted, counts.labels + counts.unlabelled_items)
            unfinished = [query for query in unfinished if len(rankings[query].rows) < wanted]
            if depth * _DEPTH_GROWTH > _MAX_DEPTH or depth > count:
                scan_exactly = True
            depth *= _DEPTH_GROWTH
        return rankings

    def _candidates(self, catalogue: FolderCatalogue, queries: np.ndarray, depth: int) -> Found:
        """Search the snapshot and the added vectors. The result may include removed rows."""
        results = []
        if self.snapshot:
            results.append(self.snapshot.search(catalogue, queries, depth))
        if len(self.added_rows):
            scores, positions = nearest(queries, self.added_vectors, depth)
            results.append((scores, self.added_rows[positions]))
        if len(results) == 1:
            return results[0]
        no_candidates = scan(queries, [], depth)  # `merge` needs at least one result.
        return merge([no_candidates, *results], depth)

    def _matches(
        self, catalogue: FolderCatalogue, scores: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Look the candidates up, in the mirror where it is up to date and otherwise in SQLite.

        Returns:
            An array of `Match` objects, and a mask of the candidates that still exist. Both are
            (queries, depth), like `scores` and `rows`.
        """
        matches = np.empty(rows.shape, object)
        exists = np.zeros(rows.shape, bool)
        scores = scores.clip(-1, 1)

        def fill(mask: np.ndarray, fields: Iterable[Sequence[Any]]) -> None:
            created = _create_matches(catalogue, fields, scores[mask].tolist())
            matches[mask] = np.fromiter(created, object)
            exists[mask] = True

        if self.snapshot and self.snapshot.mirror:
            in_snapshot = (rows >= 0) & (rows <= self.snapshot.info.last_row)
            in_mirror = in_snapshot & ~np.isin(rows, self.touched)
            fill(in_mirror, self.snapshot.mirror.entries(rows[in_mirror]))
        if entry_of := catalogue.entries(rows[~exists]):
            in_catalogue = ~exists & np.isin(rows, list(entry_of))
            entries = map(entry_of.__getitem__, rows[in_catalogue].tolist())
            fill(in_catalogue, zip(*entries, strict=True))
        return matches, exists

    def _rankings(
        self, catalogue: FolderCatalogue, scores: np.ndarray, rows: np.ndarray, k: int, one_per_label: bool
    ) -> list[Ranking]:
        """Turn the candidates, (queries, depth), into up to `k` matches for each query."""
        matches, exists = self._matches(catalogue, scores, rows)
        if exists[:, :k].all() and not one_per_label:  # The usual case needs no loop in Python.
            return list(map(Ranking, rows[:, :k].tolist(), matches[:, :k].tolist()))
        rankings = []
        for query_rows, query_matches, kept in zip(rows, matches, exists, strict=True):
            ranking = Ranking(query_rows[kept].tolist(), query_matches[kept].tolist())
            if one_per_label:
                ranking = ranking.best_of_each_label()
            rankings.append(ranking.top(k))
        return rankings


def _create_matches(catalogue: FolderCatalogue, fields: Iterable[Sequence[Any]], scores: list[float]) -> list[Match]:
    """Create a match for each score. `fields` is their ids, paths, labels and columns."""
    ids, paths, labels, metas = fields
    home = catalogue.settings.home
    if home != str(catalogue.folder):
        paths = [locate(path, home, catalogue.folder) for path in paths]
    boxes: Iterable[PixelBox | None] = repeat(None)
    if BOX_MARK in "".join(paths):  # One test for all paths is quicker, and most have no box.
        boxes = list(map(box_of, paths))
        paths = [str(file_of(path)) for path in paths]
    rerank_scores = repeat(None)
    return many(Match, ids, paths, scores, labels, metas, rerank_scores, boxes, count=len(ids))
