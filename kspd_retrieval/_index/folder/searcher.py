"""The nearest living items of an index: its snapshot, plus what was added since, minus what was removed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Self

import numpy as np
import torch

from ..._files import BOX_MARK, PixelBox, box_of, file_of
from ..._search.neighbours import Found, merge, nearest, scan
from ..catalogue import Ranking, first_of_each_label
from ..results import Match, many
from .catalogue import FolderCatalogue, locate
from .snapshot import Snapshot, SnapshotInfo

# Past this depth one exact pass over the catalogue is cheaper than asking FAISS again.
_DEEPEST = 4096
_CANDIDATES_AT_ONCE = 2**18


@dataclass(frozen=True)
class Searcher:
    """Never changed, so any thread may use it.

    Attributes:
        added: The rows and vectors that the snapshot lacks.
        touched: The snapshot's rows for which its mirror is out of date.
    """

    model: str
    snapshot: Snapshot | None
    added: tuple[np.ndarray, np.ndarray]
    last_row: int
    touched: np.ndarray
    revision: object = None

    @classmethod
    def of(cls, catalogue: FolderCatalogue, earlier: Self | None, device: torch.device) -> Self:
        """A searcher for this transaction, which reads only what `earlier` does not already hold."""
        settings = catalogue.settings
        info = SnapshotInfo(**settings.snapshot) if settings.snapshot else None
        if earlier and (earlier.model, earlier.snapshot and earlier.snapshot.info) == (settings.model, info):
            snapshot = earlier.snapshot
        else:
            earlier, snapshot = None, Snapshot.load(catalogue, info, device) if info else None
        # A later transaction's additions may lack rows that are still alive in this one.
        if earlier is None or earlier.last_row > settings.last_row:
            no_rows, no_vectors = np.empty(0, np.int64), np.empty((0, settings.dim), np.float32)
            earlier = cls(settings.model, snapshot, (no_rows, no_vectors), info.last_row if info else 0, no_rows)
        if earlier.last_row < settings.last_row:
            rows, vectors = zip(earlier.added, *catalogue.all_vectors(after=earlier.last_row), strict=True)
            added = np.concatenate(rows), np.concatenate(vectors)
            earlier = replace(earlier, added=added, last_row=settings.last_row)
        if snapshot and snapshot.mirror and earlier.revision != catalogue.revision:
            earlier = replace(earlier, touched=catalogue.touched(), revision=catalogue.revision)
        return earlier

    @property
    def is_exact(self) -> bool:
        """Whether a deeper search begins with the same matches."""
        return self.snapshot is None or not (self.snapshot.info.parameters or self.snapshot.info.refine)

    def _candidates(self, catalogue: FolderCatalogue, queries: np.ndarray, depth: int) -> Found:
        parts = [self.snapshot.search(catalogue, queries, depth)] if self.snapshot else []
        rows, vectors = self.added
        if len(rows):
            scores, positions = nearest(queries, vectors, depth)
            parts.append((scores, rows[positions]))
        return parts[0] if len(parts) == 1 else merge([scan(queries, [], depth), *parts], depth)

    def search(
        self,
        catalogue: FolderCatalogue,
        queries: np.ndarray,
        k: int,
        among: np.ndarray | None = None,
        one_per_label: bool = False,
        left_out: np.ndarray | None = None,
    ) -> list[Ranking]:
        """Look deeper for each query until it has k matches, or there are no more.

        Args:
            among: The only rows that may match. They are searched exactly.
            left_out: For each query a row that may not match, or -1.
        """
        rankings = [Ranking([], [])] * len(queries)
        spare = int(left_out is not None)
        wanted = min(k, catalogue.settings.count if among is None else len(among))
        short, depth, exact = list(range(len(queries))) if wanted else [], wanted + spare, among is not None
        while short:
            step, exhausted = max(1, _CANDIDATES_AT_ONCE // depth), False
            for part in (short[start : start + step] for start in range(0, len(short), step)):
                if exact:
                    scores, rows = scan(queries[part], catalogue.all_vectors(among=among), depth)
                    exhausted = rows.shape[1] < depth
                else:
                    scores, rows = self._candidates(catalogue, queries[part], depth)
                if left_out is not None:
                    rows = np.where(rows == left_out[part, None], -1, rows)
                found = self._rankings(catalogue, scores, rows, wanted, one_per_label)
                for query, ranking in zip(part, found, strict=True):
                    rankings[query] = ranking
            if one_per_label and depth == wanted + spare:
                wanted = min(wanted, sum(catalogue.count_labels(among)))
            short = [] if exhausted else [query for query in short if len(rankings[query].rows) < wanted]
            exact = exact or depth * 4 > _DEEPEST or depth > catalogue.settings.count
            depth *= 4
        return rankings

    def _matches(
        self, catalogue: FolderCatalogue, scores: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """In the shape of `rows`: a match for each, and whether that row is alive."""
        matches, alive, scores = np.empty(rows.shape, object), np.zeros(rows.shape, bool), scores.clip(-1, 1)

        def fill(places: np.ndarray, columns: Iterable[Sequence[Any]]) -> None:
            ids, paths, labels, metas = columns
            if (home := catalogue.settings.home) != str(catalogue.folder):
                paths = [locate(path, home, catalogue.folder) for path in paths]
            boxes: Iterable[PixelBox | None] = repeat(None)
            if BOX_MARK in "".join(paths):
                boxes, paths = list(map(box_of, paths)), [str(file_of(path)) for path in paths]
            made = many(Match, ids, paths, scores[places].tolist(), labels, metas, repeat(None), boxes, count=len(ids))
            matches[places], alive[places] = np.fromiter(made, object), True

        if self.snapshot and (mirror := self.snapshot.mirror):
            mirrored = (rows >= 0) & (rows <= self.snapshot.info.last_row) & ~np.isin(rows, self.touched)
            fill(mirrored, mirror.entries(rows[mirrored]))
        if entries := catalogue.entries(rows[~alive]):
            fetched = ~alive & np.isin(rows, list(entries))
            fill(fetched, zip(*map(entries.__getitem__, rows[fetched].tolist()), strict=True))
        return matches, alive

    def _rankings(
        self, catalogue: FolderCatalogue, scores: np.ndarray, rows: np.ndarray, k: int, one_per_label: bool
    ) -> list[Ranking]:
        matches, alive = self._matches(catalogue, scores, rows)
        if alive[:, :k].all() and not one_per_label:
            return list(map(Ranking, rows[:, :k].tolist(), matches[:, :k].tolist()))
        each = zip(rows, matches, alive, strict=True)
        rankings = [Ranking(ranked[kept].tolist(), found[kept].tolist()) for ranked, found, kept in each]
        if one_per_label:
            rankings = [ranking.at(first_of_each_label(ranking.matches)) for ranking in rankings]
        return [Ranking(ranking.rows[:k], ranking.matches[:k]) for ranking in rankings]
