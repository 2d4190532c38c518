"""Answers queries: embeds them, searches the gallery, chooses each one's class, and re-ranks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import KSPDError, require_count
from .._search.rerank import BY_VECTORS, depth_of, is_local, require_reranker
from . import labelled, queries, reranking
from .catalogue import Catalogue
from .filters import Filter
from .gallery import Ranking
from .naming import NEIGHBOURS, Shortlist, StoredQuery
from .queries import Query
from .results import Result
from .store import Store

MAX_K = 1_000_000
_SAME_IMAGE_COSINE = 0.9999  # From this cosine up, a match is taken to be the query itself.


@dataclass(frozen=True)
class Request:
    """The checked options of `Index.query`. `only` combines its `label` and its `where`."""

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
    """Answers queries under the options of one request. Use it inside one `Store.read`."""

    def __init__(self, store: Store, catalogue: Catalogue, request: Request) -> None:
        self._store = store
        self._catalogue = catalogue
        self._request = request
        self._selection = store.selection(catalogue, request.only)
        self._gallery = self._selection.gallery
        if request.only and catalogue.settings.count and self._gallery.is_empty:
            request.only.explain_why_none_pass(catalogue)

    def to_vectors(self, vectors: np.ndarray, own_rows: np.ndarray | None = None) -> list[Result]:
        """Answer queries that are already embedded. This does not re-rank.

        Args:
            vectors: Unit vectors, (queries, dim).
            own_rows: For each query, a row that it must not match, or -1. By default these follow
                from the request's `exclude_self`.
        """
        if own_rows is None:
            own_rows = self._rows_to_exclude(vectors, [None] * len(vectors))
        rankings, shortlist = self._search(vectors, own_rows)
        return self._results(rankings, shortlist)

    def to_queries(self, asked: Sequence[Any], origins: Sequence[Query]) -> list[Result]:
        """Answer queries that are images, vectors or a mix of both.

        Args:
            asked: The queries.
            origins: For each query, the image that it was cropped from, or else the query itself.
                `exclude_self` looks these up in the index.
        """
        catalogue = self._catalogue
        reranker = self._request.rerank
        needs_maps = is_local(reranker)
        image_positions = [i for i, query in enumerate(asked) if not queries.is_vector(query)]
        if needs_maps and len(image_positions) < len(asked):
            others = " or ".join(BY_VECTORS)
            raise KSPDError(f"The re-ranker {reranker} needs the query's picture, not its vector. Use {others}.")

        vectors = np.empty((len(asked), catalogue.settings.dim), np.float32)
        for i, query in enumerate(asked):
            if queries.is_vector(query):
                vectors[i] = _one_vector(query, catalogue.settings.dim)
        if image_positions:
            runner = self._store.runner(catalogue.settings.model)
            encoded = queries.embed_queries(runner, [asked[i] for i in image_positions], needs_maps)
            vectors[image_positions] = encoded["embedding"].numpy()

        rankings, shortlist = self._search(vectors, self._rows_to_exclude(vectors, origins))
        for i, ranking in enumerate(rankings):
            if not reranker or not ranking.rows:
                continue
            if needs_maps:  # Then every query is an image, so `encoded` is in the queries' order.
                maps = {name: encoded[name][i : i + 1] for name in runner.encoder.maps}
                rankings[i] = reranking.by_images(catalogue, runner, reranker, maps, ranking)
            else:
                rankings[i] = reranking.by_vectors(catalogue, reranker, vectors[i], ranking)
        return self._results(rankings, shortlist)

    def _rows_to_exclude(self, vectors: np.ndarray, origins: Sequence[object]) -> np.ndarray | None:
        """Return each query's own row in the index or -1, if the request has `exclude_self`.

        A query is looked up by its path, then by its bytes, and last by its embedding.
        """
        if not self._request.exclude_self:
            return None
        files: dict[int, Path | bytes] = {}
        for i, origin in enumerate(origins):
            if isinstance(origin, str | os.PathLike):
                files[i] = Path(origin)
            elif isinstance(origin, bytes):
                files[i] = origin
        rows = np.full(len(origins), -1, np.int64)
        rows[list(files)] = labelled.find_own_rows(self._catalogue, list(files.values()))

        not_found = np.flatnonzero(rows < 0)
        nearest = self._gallery.search(self._catalogue, vectors[not_found], 1)
        for i, ranking in zip(not_found.tolist(), nearest, strict=True):
            if ranking.rows and ranking.matches[0].score >= _SAME_IMAGE_COSINE:
                rows[i] = ranking.rows[0]
        return rows

    def _search(self, vectors: np.ndarray, own_rows: np.ndarray | None) -> tuple[list[Ranking], Shortlist]:
        """Return each query's matches, which may be more than k, and its best classes."""
        request, catalogue, gallery = self._request, self._catalogue, self._gallery
        if own_rows is not None:
            # An image that the filter excludes is not in the class sums, so it is not subtracted.
            own_rows = np.where(gallery.contains(catalogue, own_rows), own_rows, -1)

        def search(depth: int, one_per_label: bool = False) -> list[Ranking]:
            return gallery.search(catalogue, vectors, depth, one_per_label, own_rows)

        # A query's class must not depend on k or the other options, so it always comes from the
        # same ten neighbours. If the ranking may begin with others, they need their own search.
        depth = max(request.k, depth_of(request.rerank))
        if request.one_per_label or (depth > NEIGHBOURS and not gallery.is_exact):
            rankings = search(depth, request.one_per_label)
            neighbours = search(NEIGHBOURS)
        else:
            rankings = neighbours = search(max(depth, NEIGHBOURS))

        stored: list[StoredQuery | None] = [None] * len(vectors)
        if own_rows is not None:
            stored = labelled.stored_queries(catalogue, own_rows)
        return rankings, self._selection.namer.shortlist(catalogue, vectors, neighbours, stored)

    def _results(self, rankings: Sequence[Ranking], shortlist: Shortlist) -> list[Result]:
        matches = [ranking.matches[: self._request.k] for ranking in rankings]
        return self._selection.calibration.results(matches, shortlist)


def _one_vector(query: object, dim: int) -> np.ndarray:
    vectors = queries.as_vectors(query, dim)
    if len(vectors) != 1:
        raise KSPDError(f"A query is one vector, not {len(vectors)}. For many, use `search`.")
    return vectors[0]
