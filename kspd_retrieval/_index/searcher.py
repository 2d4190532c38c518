"""The nearest living items of an index: its snapshot, plus what was added since, minus what was removed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from .._search.neighbours import Found, merge, nearest, scan
from .catalogue import Catalogue, Entry, locate
from .results import Match
from .snapshot import Snapshot, SnapshotInfo

# Past this depth one exact pass over the catalogue is cheaper than asking FAISS again.
_DEEPEST = 4096
_CANDIDATES_AT_ONCE = 2**18


class Ranking(NamedTuple):
    """One query's matches, best first, and their rows."""

    rows: list[int]
    matches: list[Match]

    def at(self, positions: Sequence[int] | np.ndarray) -> "Ranking":
        return Ranking([self.rows[i] for i in positions], [self.matches[i] for i in positions])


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
    def of(cls, catalogue: Catalogue, earlier: Self | None, gpus: bool) -> Self:
        """A searcher for this transaction, which reads only what `earlier` does not already hold."""
        settings = catalogue.settings
        info = SnapshotInfo(**settings.snapshot) if settings.snapshot else None
        if earlier and (earlier.model, earlier.snapshot and earlier.snapshot.info) == (settings.model, info):
            snapshot = earlier.snapshot
        else:
            earlier, snapshot = None, Snapshot.load(catalogue, info, gpus) if info else None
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

    def _candidates(self, catalogue: Catalogue, queries: np.ndarray, depth: int) -> Found:
        parts = [self.snapshot.search(catalogue, queries, depth)] if self.snapshot else []
        rows, vectors = self.added
        if len(rows):
            scores, positions = nearest(queries, vectors, depth)
            parts.append((scores, rows[positions]))
        return parts[0] if len(parts) == 1 else merge([scan(queries, [], depth), *parts], depth)

    def search(
        self,
        catalogue: Catalogue,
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

    def _entries(self, catalogue: Catalogue, rows: np.ndarray) -> list[Entry | None]:
        """One for each of the rows, and None where that row is not alive."""
        mirror, mirrored = self.snapshot and self.snapshot.mirror, np.zeros(len(rows), bool)
        if self.snapshot and mirror:
            mirrored = (rows >= 0) & (rows <= self.snapshot.info.last_row) & ~np.isin(rows, self.touched)
        entries: list[Entry | None] = [*mirror.entries(rows[mirrored])] if mirror else []
        if not mirrored.all():
            fetched, rest = catalogue.entries(rows[~mirrored]), iter(entries)
            pairs = zip(rows.tolist(), mirrored.tolist(), strict=True)
            entries = [next(rest) if is_mirrored else fetched.get(row) for row, is_mirrored in pairs]
        if (home := catalogue.settings.home) != str(catalogue.folder):
            return [entry and (entry[0], locate(entry[1], home, catalogue.folder), *entry[2:]) for entry in entries]
        return entries

    def _rankings(
        self, catalogue: Catalogue, scores: np.ndarray, rows: np.ndarray, k: int, one_per_label: bool
    ) -> list[Ranking]:
        entries, width = self._entries(catalogue, rows.ravel()), rows.shape[1]
        rankings = []
        for query, (cosines, ranked) in enumerate(zip(scores.clip(-1, 1).tolist(), rows.tolist(), strict=True)):
            found: list = entries[query * width : (query + 1) * width]
            if one_per_label or width > k or None in found:
                kept = _kept(found, one_per_label)[:k]
                found, cosines, ranked = ([values[i] for i in kept] for values in (found, cosines, ranked))
            pairs = zip(found, cosines, strict=True)
            matches = [Match(id, path, cosine, label, meta) for (id, path, label, meta), cosine in pairs]
            rankings.append(Ranking(ranked, matches))
        return rankings


def _kept(entries: Sequence[Entry | None], one_per_label: bool) -> list[int]:
    """The positions of the living entries, and with `one_per_label` only of the first with each label."""
    firsts: dict[object, int] = {}
    for position, entry in enumerate(entries):
        if entry is not None:
            label = entry[2] if one_per_label else None
            firsts.setdefault(position if label is None else label, position)
    return list(firsts.values())
