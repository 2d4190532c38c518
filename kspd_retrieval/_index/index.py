"""The index as users hold it."""

import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from .._data import as_label
from .._distributed import Processes
from .._embedding import Runner
from .._errors import KSPDError, require_count
from .._files import StrPath, absolute
from .._models import ModelSource
from .._search.rerank import BY_VECTORS, depth_of, is_local, require_reranker
from . import changing, querying
from .catalogue import Catalogue, transaction
from .items import Changes, Listing, rows_to_remove
from .presets import AUTO, choose
from .querying import Box, Query
from .results import Result
from .searcher import Searcher
from .writing import writing

T = TypeVar("T")
MAX_K = 1_000_000
Names = str | Iterable[str]


def _names(names: Names | None) -> list[str]:
    return [] if names is None else [str(name) for name in ([names] if isinstance(names, str | int) else names)]


class Index:
    """A folder of embedded images, with its own copy of the model. Get one from `build` or `open`.

    Many threads may use it at once, and each call sees what any process has committed before it. Each change
    is whole or absent, whenever the process dies. Under `accelerate launch` every process must call `build`,
    `add` and `rebuild`, which share the images out.
    """

    def __init__(self, path: StrPath, device: str | None = None) -> None:
        self._folder, self._device = absolute(path), device
        self._lock, self._closed = threading.Lock(), False
        self._searcher: Searcher | None = None
        self._loaded: tuple[str, Runner] | None = None

    @classmethod
    def build(
        cls,
        path: StrPath,
        data: StrPath,
        model: ModelSource | None = None,
        *,
        preset: str = AUTO,
        split: str | None = None,
        device: str | None = None,
        image_size: int | None = None,
    ) -> Self:
        """Embed DATA into a new index. The same call goes on with a build that was interrupted.

        Args:
            data: A folder, a table, a benchmark's layout, or the `.npz` that `model` wrote.
            model: See `load_model`. A backbone's name gets a compression fitted on these images.
            preset: "auto", "exact", "half", "hnsw", "ivf-sq", "ivf-pq", or a FAISS factory string.
            image_size: The side in pixels at which a backbone sees the images. The default is the backbone's own.
        """
        changing.build(absolute(path), Listing.read(data, split), model, preset, image_size, Processes.launched(device))
        return cls(path, device)

    @classmethod
    def open(cls, path: StrPath, *, device: str | None = None) -> Self:
        """Check an index and load its snapshot. The model is loaded when an image first needs it."""
        index = cls(path, device)
        index._read(index._searcher_of)
        return index

    def close(self) -> None:
        self._closed, self._searcher, self._loaded = True, None, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._read(lambda catalogue: catalogue.settings.count)

    def _open_folder(self) -> Path:
        if self._closed:
            raise KSPDError(f"The index {self._folder} has been closed. Open it again with Index.open.")
        return self._folder

    def _read(self, work: Callable[[Catalogue], T]) -> T:
        """Run `work` in one transaction, and again if a writer has meanwhile deleted a file that it names."""
        while True:
            with transaction(self._open_folder()) as catalogue:
                try:
                    return work(catalogue)
                except (FileNotFoundError, KSPDError) as error:
                    with transaction(self._folder) as now:
                        old, new = catalogue.settings, now.settings
                    if (old.snapshot, old.model) != (new.snapshot, new.model):
                        continue
                    if isinstance(error, KSPDError):
                        raise
                    raise KSPDError(
                        f"The index lacks {error.filename or error}. Restore it, or run `kspd index rebuild`, "
                        "with --model if the model is what is missing."
                    ) from None

    def _searcher_of(self, catalogue: Catalogue) -> Searcher:
        with self._lock:
            self._searcher = Searcher.of(catalogue, self._searcher, gpus=self._device != "cpu")
            return self._searcher

    def _runner_of(self, name: str) -> Runner:
        with self._lock:
            if self._loaded is None or self._loaded[0] != name:
                self._loaded = (
                    name,
                    Runner.of(changing.stored_model(self._folder, name), Processes.single(self._device)),
                )
            return self._loaded[1]

    def info(self) -> dict[str, Any]:
        """`count`, `labels`, `dim`, `preset`, its measured `recall`, `fingerprint` and `format_version`."""

        def describe(catalogue: Catalogue) -> dict[str, Any]:
            settings = catalogue.settings
            snapshot = settings.snapshot or {"preset": choose(settings.preset, 0), "recall": 1.0}
            return {
                "count": settings.count,
                "labels": catalogue.count_labels()[0],
                "dim": settings.dim,
                "preset": snapshot["preset"],
                "recall": snapshot["recall"],
                "fingerprint": settings.model.removeprefix("model-"),
                "format_version": settings.format_version,
            }

        return self._read(describe)

    def add(self, data: StrPath, *, prune: bool = False, label: str | None = None, split: str | None = None) -> Changes:
        """Embed what is new or changed in DATA, and update the labels of the rest.

        Args:
            prune: Also drop what DATA once held and now lacks.
            label: Give every image this label.

        Returns:
            The counts `added`, `updated` and `removed`, and in `skipped` why any image could not be read.
        """
        folder, processes = self._open_folder(), Processes.launched(self._device)

        def runner_of(name: str) -> Runner:
            runner = self._read(lambda _: self._runner_of(name))
            return runner if processes.count == 1 else Runner.of(changing.stored_model(folder, name), processes)

        return changing.add(folder, Listing.read(data, split, label), prune, processes, runner_of)

    def remove(self, *paths: StrPath, id: Names | None = None, label: Names | None = None) -> int:
        """Drop images by path or folder, by id and by label, and return how many. Their files stay."""
        with writing(self._open_folder()) as catalogue:
            rows = rows_to_remove(catalogue, paths, _names(id), _names(label))
            catalogue.delete(rows)
        return len(rows)

    def rebuild(
        self, model: ModelSource | None = None, *, preset: str | None = None, image_size: int | None = None
    ) -> None:
        """Move to another preset, which embeds nothing, or to another model. The ids stay."""
        changing.rebuild(self._open_folder(), model, preset, image_size, Processes.launched(self._device))

    def query(
        self,
        image: Query,
        k: int = 10,
        *,
        box: Box | None = None,
        label: Names | None = None,
        one_per_label: bool = False,
        rerank: str | None = None,
    ) -> Result:
        """The `k` nearest images, or all if there are fewer.

        Args:
            image: A path, a file's bytes, an open file, a PIL image or an embedding.
            box: Search for this part alone: left, top, right and bottom, in pixels.
            label: Search only among these labels.
            one_per_label: Keep only each label's best match.
            rerank: Order the first results again: by their vectors, with "reciprocal" or "qe", or by their images,
                with "patches", "keypoints", "sum", "mmd" or "emd".
        """
        image = image if box is None else querying.cropped(image, box)
        return self.query_many([image], k, label=label, one_per_label=one_per_label, rerank=rerank)[0]

    def query_many(
        self,
        images: Iterable[Query],
        k: int = 10,
        *,
        label: Names | None = None,
        one_per_label: bool = False,
        rerank: str | None = None,
    ) -> list[Result]:
        """`query` for each image, in batches."""
        if isinstance(images, str | bytes | os.PathLike | Image.Image):
            raise KSPDError("query_many takes a list of images. For one, use query.")
        require_reranker(rerank)
        queries: list[Any] = [querying.rereadable(image) for image in images]
        pictures = [i for i, query in enumerate(queries) if not querying.is_vector(query)]
        local = is_local(rerank)
        if local and len(pictures) < len(queries):
            others = " or ".join(BY_VECTORS)
            raise KSPDError(f"The re-ranker {rerank} needs the query's picture, not its vector. Use {others}.")
        labels, depth = self._checked(k, label), max(k, depth_of(rerank))

        def work(catalogue: Catalogue) -> list[Result]:
            vectors = np.empty((len(queries), catalogue.settings.dim), np.float32)
            for i in set(range(len(queries))).difference(pictures):
                if len(rows := querying.as_vectors(queries[i], catalogue.settings.dim)) != 1:
                    raise KSPDError(f"A query is one vector, not {len(rows)}. For many, use search.")
                vectors[i] = rows[0]
            if pictures:
                runner = self._runner_of(catalogue.settings.model)
                encoded = querying.embed_queries(runner, [queries[i] for i in pictures], local)
                vectors[pictures] = encoded["embedding"].numpy()
            rankings = self._searcher_of(catalogue).search(catalogue, vectors, depth, labels, one_per_label)
            for i, ranking in enumerate(rankings):
                if rerank and ranking and local:
                    maps = {name: encoded[name][i : i + 1] for name in runner.encoder.maps}
                    rankings[i] = querying.by_images(runner, rerank, maps, ranking)
                elif rerank and ranking:
                    rankings[i] = querying.by_vectors(catalogue, rerank, vectors[i], ranking)
            return [Result.of([match for _, match in ranking[:k]]) for ranking in rankings]

        return self._read(work)

    def search(
        self, vectors: np.ndarray | Tensor, k: int = 10, *, label: Names | None = None, one_per_label: bool = False
    ) -> list[Result]:
        """`query` for each row of (n, dim). The rows need not have unit length."""
        labels = self._checked(k, label)

        def work(catalogue: Catalogue) -> list[Result]:
            queries = querying.as_vectors(vectors, catalogue.settings.dim)
            rankings = self._searcher_of(catalogue).search(catalogue, queries, k, labels, one_per_label)
            return [Result.of([match for _, match in ranking]) for ranking in rankings]

        return self._read(work)

    @staticmethod
    def _checked(k: int, label: Names | None) -> set[str] | None:
        require_count("k", k)
        if k > MAX_K:
            raise KSPDError(f"k is {k:,}, and the limit is {MAX_K:,}. Ask for fewer matches.")
        return None if label is None else {as_label(name) or "" for name in _names(label)}
