"""From queries to results: search, name, re-rank."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import KSPDError, require_count
from .._search.rerank import BY_VECTORS, depth_of, is_local, require_reranker
from . import labelled, queries, reranking
from .catalogue import Catalogue, Ranking
from .filters import Filter
from .naming import NEIGHBOURS, Shortlist
from .queries import Query
from .results import Result
from .store import Store

MAX_K = 1_000_000
_SAME_FROM = 0.9999


@dataclass(frozen=True)
class Request:
    """The options of `Index.query`."""

    k: int
    only: Filter | None = None
    one_per_label: bool = False
    rerank: str | None = None
    exclude_self: bool = False

    def __post_init__(self) -> None:
        require_count("k", self.k)
        if self.k > MAX_K:
            raise KSPDError(f"k is {self.k:,}, and the limit is {MAX_K:,}. Ask for fewer matches.")
        require_reranker(self.rerank)


class Answering:
    """One request, in one transaction."""

    def __init__(self, store: Store, catalogue: Catalogue, request: Request) -> None:
        self._store, self._catalogue, self._request = store, catalogue, request
        self._selection = store.selection(catalogue, request.only)
        self._gallery = self._selection.gallery
        if request.only and catalogue.settings.count and self._gallery.is_empty:
            request.only.explain_why_none_pass(catalogue)

    def to_vectors(self, vectors: np.ndarray, own_rows: np.ndarray | None = None) -> list[Result]:
        """`own_rows` has the row that each query must not match, or -1."""
        if own_rows is None:
            own_rows = self._own_rows(vectors, [None] * len(vectors))
        return self._results(*self._search(vectors, own_rows))

    def to_queries(self, asked: Sequence[Any], origins: Sequence[Query]) -> list[Result]:
        """`origins` are what the queries were cropped from, or the queries again."""
        rerank, settings = self._request.rerank, self._catalogue.settings
        pictures = [i for i, query in enumerate(asked) if not queries.is_vector(query)]
        if is_local(rerank) and len(pictures) < len(asked):
            others = " or ".join(BY_VECTORS)
            raise KSPDError(f"The re-ranker {rerank} needs the query's picture, not its vector. Use {others}.")
        vectors = np.empty((len(asked), settings.dim), np.float32)
        for i in set(range(len(asked))).difference(pictures):
            if len(rows := queries.as_vectors(asked[i], settings.dim)) != 1:
                raise KSPDError(f"A query is one vector, not {len(rows)}. For many, use search.")
            vectors[i] = rows[0]
        if pictures:
            runner = self._store.runner(settings.model)
            encoded = queries.embed_queries(runner, [asked[i] for i in pictures], is_local(rerank))
            vectors[pictures] = encoded["embedding"].numpy()

        rankings, shortlist = self._search(vectors, self._own_rows(vectors, origins))
        for i, ranking in enumerate(rankings):
            if rerank and ranking.rows and is_local(rerank):
                maps = {name: encoded[name][i : i + 1] for name in runner.encoder.maps}
                rankings[i] = reranking.by_images(self._catalogue, runner, rerank, maps, ranking)
            elif rerank and ranking.rows:
                rankings[i] = reranking.by_vectors(self._catalogue, rerank, vectors[i], ranking)
        return self._results(rankings, shortlist)

    def _own_rows(self, vectors: np.ndarray, origins: Sequence[object]) -> np.ndarray | None:
        """A query is the image at its path or with its bytes, or failing that a first match with the same embedding."""
        if not self._request.exclude_self:
            return None
        given = {
            i: Path(origin) if isinstance(origin, str | os.PathLike) else origin for i, origin in enumerate(origins)
        }
        files = {i: file for i, file in given.items() if isinstance(file, Path | bytes)}
        rows = np.full(len(origins), -1, np.int64)
        rows[list(files)] = labelled.own_rows(self._catalogue, list(files.values()))
        (others,) = np.nonzero(rows < 0)
        firsts = self._gallery.search(self._catalogue, vectors[others], 1)
        rows[others] = [r.rows[0] if r.rows and r.matches[0].score >= _SAME_FROM else -1 for r in firsts]
        return rows

    def _search(self, vectors: np.ndarray, own_rows: np.ndarray | None) -> tuple[list[Ranking], Shortlist]:
        request, catalogue, gallery = self._request, self._catalogue, self._gallery
        if own_rows is not None:
            own_rows = np.where(gallery.holds(catalogue, own_rows), own_rows, -1)

        def search(depth: int, one_per_label: bool = False) -> list[Ranking]:
            return gallery.search(catalogue, vectors, depth, one_per_label, own_rows)

        # The name comes from the same ten neighbours whatever was asked for. One search gives both where it can.
        depth = max(request.k, depth_of(request.rerank))
        if request.one_per_label or (depth > NEIGHBOURS and not gallery.is_exact):
            rankings, neighbours = search(depth, request.one_per_label), search(NEIGHBOURS)
        else:
            rankings = neighbours = search(max(depth, NEIGHBOURS))
        selves = [None] * len(vectors) if own_rows is None else labelled.stored_selves(catalogue, own_rows)
        return rankings, self._selection.namer.shortlist(catalogue, vectors, neighbours, selves)

    def _results(self, rankings: Sequence[Ranking], shortlist: Shortlist) -> list[Result]:
        matches = [ranking.matches[: self._request.k] for ranking in rankings]
        return self._selection.calibration.results(matches, shortlist)
