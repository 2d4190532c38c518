"""The nearest living items of an index: its snapshot, plus what was added since, minus what was removed."""

import json
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .._console import warn
from .._errors import unknown
from .._search.neighbours import Found, merge, nearest, scan
from .catalogue import Catalogue, locate
from .results import Match
from .snapshot import Snapshot, SnapshotInfo

# Past this depth one exact pass over the catalogue is cheaper than asking FAISS again.
_DEEPEST = 4096
_CANDIDATES_AT_ONCE = 2**18

Ranking = list[tuple[int, Match]]
"""Rows and their matches, best first."""


@dataclass(frozen=True)
class Searcher:
    """Never changed, so any thread may use it. `added` holds the rows and vectors that the snapshot lacks."""

    model: str
    snapshot: Snapshot | None
    added: tuple[np.ndarray, np.ndarray]
    last_row: int

    @classmethod
    def of(cls, catalogue: Catalogue, earlier: Self | None, gpus: bool) -> Self:
        """A searcher for this transaction, which reads only what `earlier` does not already hold."""
        settings = catalogue.settings
        info = SnapshotInfo(**settings.snapshot) if settings.snapshot else None
        if earlier and (earlier.model, earlier.snapshot and earlier.snapshot.info) == (settings.model, info):
            snapshot = earlier.snapshot
        else:
            earlier, snapshot = None, Snapshot.load(catalogue.folder, info, gpus) if info else None
        # A later transaction's additions may lack rows that are still alive in this one.
        if earlier is None or earlier.last_row > settings.last_row:
            nothing = np.empty(0, np.int64), np.empty((0, settings.dim), np.float32)
            earlier = cls(settings.model, snapshot, nothing, info.last_row if info else 0)
        if earlier.last_row == settings.last_row:
            return earlier
        rows, vectors = zip(earlier.added, *catalogue.all_vectors(after=earlier.last_row), strict=True)
        return replace(earlier, added=(np.concatenate(rows), np.concatenate(vectors)), last_row=settings.last_row)

    def _candidates(self, catalogue: Catalogue, queries: np.ndarray, depth: int) -> Found:
        parts = [self.snapshot.search(catalogue, queries, depth)] if self.snapshot else []
        rows, vectors = self.added
        if len(rows):
            scores, positions = nearest(queries, vectors, depth)
            parts.append((scores, rows[positions]))
        return parts[0] if len(parts) == 1 else merge([scan(queries, [], depth), *parts], depth)

    def search(
        self, catalogue: Catalogue, queries: np.ndarray, k: int, labels: Collection[str] | None, one_per_label: bool
    ) -> list[Ranking]:
        """Look deeper for each query until it has k matches, or there are no more."""
        rankings: list[Ranking] = [[] for _ in queries]
        wanted = depth = min(k, catalogue.settings.count)
        short, exact = list(range(len(queries))) if wanted else [], labels is not None
        while short:
            step, exhausted = max(1, _CANDIDATES_AT_ONCE // depth), False
            for part in (short[start : start + step] for start in range(0, len(short), step)):
                if exact:
                    found = scan(queries[part], catalogue.all_vectors(labels=labels), depth)
                    exhausted = found[1].shape[1] < depth
                else:
                    found = self._candidates(catalogue, queries[part], depth)
                for query, ranking in zip(part, _rankings(catalogue, found, wanted, one_per_label), strict=True):
                    rankings[query] = ranking
            if one_per_label and depth == wanted:
                wanted = min(wanted, sum(catalogue.count_labels()) if labels is None else len(labels))
            short = [] if exhausted else [query for query in short if len(rankings[query]) < wanted]
            depth *= 4
            exact = exact or depth > _DEEPEST
        if labels and rankings and not rankings[0]:
            warn(str(unknown("label", min(labels), catalogue.labels())))
        return rankings


def _rankings(catalogue: Catalogue, found: Found, k: int, one_per_label: bool) -> list[Ranking]:
    entries = catalogue.entries(found[1])
    home = catalogue.settings.home
    moved = home != str(catalogue.folder)
    rankings = []
    for scores, rows in zip(found[0].clip(-1, 1).tolist(), found[1].tolist(), strict=True):
        ranking: Ranking = []
        taken = set()
        for score, row in zip(scores, rows, strict=True):
            if (entry := entries.get(row)) is None:
                continue
            _, id, stored, label, meta = entry
            if one_per_label and label is not None:
                if label in taken:
                    continue
                taken.add(label)
            path = locate(os.fsdecode(stored), home, catalogue.folder) if moved else os.fsdecode(stored)
            ranking.append((row, Match(id, path, score, label, json.loads(meta) if meta else {})))
            if len(ranking) == k:
                break
        rankings.append(ranking)
    return rankings
