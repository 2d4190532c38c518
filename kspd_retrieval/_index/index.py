"""`Index`, the public face of both stores. Its docstrings are the manual's reference."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from PIL import Image
from torch import Tensor

from .._data import DataSource, ImageSource
from .._distributed import Processes
from .._embedding import Runner
from .._errors import KSPDError, require_between
from .._files import StrPath
from .._models import ModelSource
from . import adding, calibrating, queries
from .answering import Answering, Request
from .assessment import assess, require_known
from .calibration import PRECISION
from .catalogue import Catalogue
from .copies import Copy
from .copying import copy_index
from .describing import describe
from .filters import Filter, Names, Where, as_names
from .folder import FolderStore
from .items import Changes, rows_to_remove
from .labelled import Labelled
from .listing import Listing
from .queries import Box, Query, rereadable
from .results import Result
from .store import Store
from .stores import open_store


class Index:
    """A searchable collection of embedded images. Create one with `build`, or `open` one.

    An index is a folder that contains its own copy of the model. It can also be a Milvus
    collection, named as `milvus://HOST:PORT/NAME`.

    Many threads may use one index at once. Each call sees every change that any process has
    finished. In a folder, a change is all or nothing, even if the process is killed. Under
    `accelerate launch`, make any call to `build`, `add` or `rebuild` in every process.

    Args:
        path: The index's folder, or its Milvus address. Nothing is checked until the first call.
        device: As for `open`.
        model: As for `open`.

    Example:
        >>> with kr.Index.open("indexes/photos") as index:
        ...     len(index), index.query("query.jpg").label
        (60, 'Pink-Lady')
    """

    def __init__(self, path: StrPath, device: str | None = None, *, model: ModelSource | None = None) -> None:
        store = open_store(path, device, model)
        self._name, self._device = store.name, device
        self._open: Store | None = store

    @classmethod
    def build(
        cls,
        path: StrPath,
        data: DataSource,
        model: ModelSource | None = None,
        *,
        preset: str = "auto",
        split: str | None = None,
        device: str | None = None,
        image_size: int | None = None,
    ) -> Self:
        """Embed images into a new index. Repeat the call to continue an interrupted build.

        Args:
            path: A new folder, or a Milvus address.
            data: The images: DATA, or a `.npz` file that `kspd embed` wrote with `model`.
            model: MODEL, by default ResNet-18. For a plain backbone, the head is fitted to these
                images, without using their labels.
            preset: The search method: "auto", "exact", "half", "hnsw", "ivf-sq", "ivf-pq", or a
                FAISS factory string.
            split: Index only this split of `data`, such as "train".
            device: As for `open`.
            image_size: For a plain backbone, the side of its input in pixels. The default is the
                backbone's own.

        Returns:
            The open index.

        Raises:
            KSPDError: If `path` is neither empty nor an interrupted build, or `data` or `model`
                cannot be read.

        Example:
            >>> index = kr.Index.build("indexes/new", "photos", "runs/photos", split="train")
            >>> len(index)
            60
        """
        index = cls(path, device)
        index._store.build(Listing.read(data, split), model, preset, image_size, Processes.launched(device))
        return index

    @classmethod
    def open(cls, path: StrPath, *, device: str | None = None, model: ModelSource | None = None) -> Self:
        """Open an index for searching. Its model is loaded when the first image needs it.

        Args:
            path: The index's folder, or its Milvus address.
            device: "cpu", "cuda", "cuda:N" or "mps". The default is a GPU if there is one.
            model: The MODEL that embedded the images. Only an index in Milvus needs it.

        Returns:
            The open index.

        Raises:
            KSPDError: If the index is missing, damaged or unfinished, or was not built with `model`.

        Example:
            >>> index = kr.Index.open("indexes/photos", device="cpu")
        """
        index = cls(path, device, model=model)
        store = index._store
        store.read(store.gallery)
        if model is not None:
            store.read(lambda catalogue: store.check_model(catalogue.settings.model))
        return index

    def close(self) -> None:
        """Release the index's resources. A `with` block does this when it ends.

        Example:
            >>> index.close()
        """
        if self._open is not None:
            self._open.close()
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._store.read(lambda catalogue: catalogue.settings.count)

    @property
    def _store(self) -> Store:
        if (store := self._open) is None:
            raise KSPDError(f"The index {self._name} has been closed. Open it again with Index.open.")
        return store

    def info(self) -> dict[str, Any]:
        """Check the index's model, and describe the index.

        Returns:
            A dictionary with the keys of `kspd index info --json`. Among them are the `count` of
            images, the number of `labels`, and the embedding's size `dim`.

        Raises:
            KSPDError: If the index or its model is damaged.

        Example:
            >>> info = index.info()
            >>> info["count"], info["labels"], info["preset"]
            (60, 5, 'exact')
        """
        return describe(self._store)

    def add(
        self, data: DataSource, *, prune: bool = False, label: str | None = None, split: str | None = None
    ) -> Changes:
        """Embed the images that are new or changed, and update the labels of the others.

        The index refers to these files by their paths, and does not copy them.

        Args:
            data: The images, as for `build`.
            prune: Also remove images. With a folder, it removes those whose files were deleted
                from that folder. With a table, it removes those that were added from that table
                and are no longer listed in it.
            label: Give every image this label.
            split: Add only this split of `data`.

        Returns:
            An object with the counts `added`, `updated` and `removed`. Its list `skipped` has a
            message for each image that could not be read.

        Raises:
            KSPDError: If `data` cannot be read, or one of its ids belongs to another image.

        Example:
            >>> index.add("more")
            Changes(added=6, updated=0, removed=0, skipped=[])
        """
        store = self._store
        processes = Processes.launched(self._device)

        def runner_of(name: str) -> Runner:
            runner = store.read(lambda _: store.runner(name))
            if processes.count == 1:
                return runner
            return Runner.of(store.load_model(name), processes)

        listing = Listing.read(data, split, label)
        return adding.add(lambda: store.writing(bulk=True), listing, prune, processes, runner_of)

    def add_image(
        self, image: ImageSource, label: str | None = None, id: str | None = None, meta: Mapping[str, str] | None = None
    ) -> str:
        """Add one image. The index keeps its own copy of it.

        Args:
            image: A path, a file's bytes, an open file or a PIL image.
            label: The image's class, new or existing.
            id: The image's id. If `add_image` has added an image with this id before, that one is
                replaced. Without an id, a file that the index already contains is not added
                twice: only its label and `meta` are updated.
            meta: Columns that come back in `Match.meta`, and that `where` can filter on.

        Returns:
            The image's id.

        Raises:
            KSPDError: If the image cannot be read, or if `id` belongs to an image from a folder or
                a table.

        Example:
            >>> index.add_image("query.jpg", "Pink-Lady", id="shelf-7", meta={"store": "north"})
            'shelf-7'
        """
        store = self._store
        copy = Copy.of(image, label, id, meta)
        with store.writing() as catalogue:
            runner = store.read(lambda _: store.runner(catalogue.settings.model))
            return copy.add_to(catalogue, lambda: copy.embedding(runner))

    def remove(self, *paths: StrPath, id: Names | None = None, label: Names | None = None) -> int:
        """Remove images from the index. Your own files are not deleted.

        Args:
            paths: Image files, or folders of them.
            id: One id, or several.
            label: One label, or several. Every image with such a label is removed.

        Returns:
            The number of images that were removed.

        Raises:
            KSPDError: If a path, an id or a label matches no image. Nothing is removed then.

        Example:
            >>> index.remove(label="Royal-Gala")
            12
        """
        with self._store.writing() as catalogue:
            rows = rows_to_remove(catalogue, paths, as_names(id), as_names(label))
            catalogue.delete(rows)
        return len(rows)

    def rebuild(
        self, model: ModelSource | None = None, *, preset: str | None = None, image_size: int | None = None
    ) -> None:
        """Switch to another preset or another model. The images keep their ids.

        Args:
            model: Embed every image again with this MODEL. Without it, nothing is embedded.
            preset: The new search method, as for `build`.
            image_size: As for `build`.

        Raises:
            KSPDError: If the index is in Milvus, or the model or the preset cannot be used.

        Example:
            >>> index.rebuild(preset="hnsw")
            >>> index.info()["preset"]
            'hnsw'
        """
        self._store.rebuild(model, preset, image_size, Processes.launched(self._device))

    def copy(self, path: StrPath, *, preset: str = "auto") -> Self:
        """Copy the index, with its ids and its calibration. Nothing is embedded again.

        Args:
            path: A new folder, or a Milvus address.
            preset: The copy's search method, as for `build`.

        Returns:
            The copy, open.

        Raises:
            KSPDError: If something already exists at `path`.

        Example:
            >>> len(index.copy("indexes/backup"))
            60
        """
        store = self._store
        copied = type(self)(path, self._device)
        copy_index(store, copied._store, preset)
        if not isinstance(copied._store, FolderStore):  # Milvus keeps no model, so the copy borrows ours.
            if isinstance(store, FolderStore):
                copied._store.given_model = store.folder
            else:
                copied._store.given_model = store.given_model
        return copied

    def calibrate(
        self, data: DataSource = None, precision: float = PRECISION, *, split: str | None = None
    ) -> dict[str, Any]:
        """Adjust `Result.probability` to your photographs, and set the threshold for `known`.

        Args:
            data: Labelled images that are not in the index, and that resemble your real queries.
                Include classes that the index lacks. Without it, the index uses its own images.
            precision: Of the results whose `known` is True, the share that should have the right label.
            split: Use only this split of `data`. The default is val, or else test, or else all.

        Returns:
            A dictionary of `calibrated_on`, `precision`, and the `threshold` that a probability
            must reach for `known`.

        Raises:
            KSPDError: If the index has no labels, or `data` has none of its classes.

        Example:
            >>> index.calibrate("photos/test", precision=0.95)["calibrated_on"]
            'held-out images'
        """
        require_between("precision", precision, 0.01, 0.9999)
        store = self._store
        images = None
        if data is not None or split is not None:
            listing = Listing.of_queries(data, split, ("val", "test"))
            images = store.read(lambda catalogue: Labelled.embed(catalogue, listing, store.runner))
        with store.writing(bulk=True) as catalogue:
            if not catalogue.count_classes():
                raise KSPDError(f"The index {self._name} has no labels, so it names nothing. Add labelled images.")
            if images is not None:
                require_known(catalogue, images, listing)
            held_out = calibrating.usable(catalogue, images)
            calibration = calibrating.calibrate(catalogue, store.gallery(catalogue), precision, held_out)
        calibrating.warn_if_unfitted(calibration)
        return calibration.summary()

    def evaluate(self, data: DataSource, *, split: str | None = None) -> dict[str, Any]:
        """Query the index with labelled images, and measure how often it names them correctly.

        Args:
            data: The labelled images. A label that the index lacks counts as an unknown class.
            split: Use only this split of `data`. The default is test, or else val, or else all.

        Returns:
            A dictionary with the keys of `kspd index evaluate --json`. Among them are the accuracy
            `top1`, the share of the queries that was `answered`, and the answers' `precision`.

        Raises:
            KSPDError: If `data` cannot be read, or has no labels.

        Example:
            >>> figures = index.evaluate("photos/test")
            >>> figures["queries"], 0 <= figures["top1"] <= 1
            (40, True)
        """
        return assess(self._store, Listing.of_queries(data, split)).metrics()

    def query(
        self,
        image: Query,
        k: int = 10,
        *,
        box: Box | None = None,
        label: Names | None = None,
        one_per_label: bool = False,
        rerank: str | None = None,
        where: Where | None = None,
        exclude_self: bool = False,
    ) -> Result:
        """Find an image's nearest matches, and name its class.

        Args:
            image: A path, a file's bytes, an open file, a PIL image, or an embedding.
            k: The most matches to return.
            box: Search for this part of the image alone: (left, top, right, bottom) in pixels.
            label: Search only the images with this label, or with one of these labels.
            one_per_label: Keep only the best match of each label.
            rerank: Reorder the first matches. "reciprocal" and "qe" use the stored embeddings.
                "patches", "keypoints", "sum", "mmd" and "emd" read the matches' files again.
            where: Search only the images whose columns have these values, such as
                `{"store": ["north", "east"]}`.
            exclude_self: If the image is in the index, answer as if it were not.

        Returns:
            A `Result`, with the matches, the best class and its probability.

        Raises:
            KSPDError: If the image cannot be read, or an option is invalid.

        Example:
            >>> result = index.query("query.jpg", k=3)
            >>> result.label, len(result.matches)
            ('Pink-Lady', 3)
        """
        request = Request(k, Filter.of(label, where), one_per_label, rerank, exclude_self)
        source = rereadable(image)
        asked = [source] if box is None else queries.crops(source, [box])
        return self._answer(asked, request, [source])[0]

    def query_many(
        self,
        images: Iterable[Query],
        k: int = 10,
        *,
        label: Names | None = None,
        one_per_label: bool = False,
        rerank: str | None = None,
        where: Where | None = None,
        exclude_self: bool = False,
    ) -> list[Result]:
        """Query with many images, in batches. The other arguments are those of `query`.

        Args:
            images: Each is anything that `query` takes.

        Returns:
            A `Result` for each image, in order.

        Raises:
            KSPDError: As `query` does.

        Example:
            >>> len(index.query_many(Path("more/Kaiser").glob("*.jpg")))
            2
        """
        if isinstance(images, str | bytes | os.PathLike | Image.Image):
            raise KSPDError("query_many takes a list of images. For one, use query.")
        request = Request(k, Filter.of(label, where), one_per_label, rerank, exclude_self)
        sources = list(map(rereadable, images))
        return self._answer(sources, request, sources)

    def query_boxes(
        self,
        image: ImageSource,
        boxes: Iterable[Box],
        k: int = 10,
        *,
        label: Names | None = None,
        one_per_label: bool = False,
        rerank: str | None = None,
        where: Where | None = None,
        exclude_self: bool = False,
    ) -> list[Result]:
        """Query with several parts of one image. The other arguments are those of `query`.

        Args:
            image: A path, a file's bytes, an open file or a PIL image.
            boxes: Each is (left, top, right, bottom) in pixels.

        Returns:
            A `Result` for each box, in order.

        Raises:
            KSPDError: As `query` does, or if a box lies outside the image.

        Example:
            >>> left, right = index.query_boxes("query.jpg", [(0, 0, 40, 70), (40, 0, 80, 70)])
        """
        request = Request(k, Filter.of(label, where), one_per_label, rerank, exclude_self)
        source = rereadable(image)
        crops = queries.crops(source, boxes)
        return self._answer(crops, request, [source] * len(crops))

    def search(
        self,
        vectors: np.ndarray | Tensor,
        k: int = 10,
        *,
        label: Names | None = None,
        one_per_label: bool = False,
        where: Where | None = None,
        exclude_self: bool = False,
    ) -> list[Result]:
        """Query with embeddings that you already have. The other arguments are those of `query`.

        Args:
            vectors: An array or a tensor of the shape (n, dim). Its rows need not have unit length.

        Returns:
            A `Result` for each row, in order.

        Raises:
            KSPDError: If the rows have the wrong size, or are not finite.

        Example:
            >>> len(index.search(torch.randn(4, index.info()["dim"]), k=5))
            4
        """
        store = self._store
        request = Request(k, Filter.of(label, where), one_per_label, None, exclude_self)

        def work(catalogue: Catalogue) -> list[Result]:
            answering = Answering(store, catalogue, request)
            return answering.to_vectors(queries.as_vectors(vectors, catalogue.settings.dim))

        return store.read(work)

    def _answer(self, asked: Sequence[Query], request: Request, origins: Sequence[Query]) -> list[Result]:
        store = self._store
        return store.read(lambda catalogue: Answering(store, catalogue, request).to_queries(asked, origins))


def store_of(index: Index) -> Store:
    """Return an open index's store, so that the rest of the package can reuse its loaded model."""
    return index._store
