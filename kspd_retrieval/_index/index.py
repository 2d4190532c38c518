"""The index as users hold it."""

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
from .items import Changes, Listing, rows_to_remove
from .labelled import Labelled
from .queries import Box, Query, rereadable
from .results import Result
from .store import Store
from .stores import open_store


class Index:
    """Embedded images that can be searched. Get one from `build` or `open`.

    It is a folder with its own copy of the model, or a Milvus collection, `milvus://HOST:PORT/NAME`. Many threads
    may use it at once, and each call sees what any process has committed before it. In a folder each change is whole
    or absent, whenever the process dies. Under `accelerate launch` every process must call `build`, `add` and
    `rebuild`, which share the images out.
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
        """Embed DATA into a new index. The same call goes on with a build that was interrupted.

        Args:
            data: A folder, a table, a dataset as `train` takes it, or the `.npz` that `model` wrote.
            model: See `load_model`. A backbone's name gets a compression fitted on these images.
            preset: "auto", "exact", "half", "hnsw", "ivf-sq", "ivf-pq", or a FAISS factory string.
            image_size: The side in pixels at which a backbone sees the images. The default is the backbone's own.
        """
        index = cls(path, device)
        index._store.build(Listing.read(data, split), model, preset, image_size, Processes.launched(device))
        return index

    @classmethod
    def open(cls, path: StrPath, *, device: str | None = None, model: ModelSource | None = None) -> Self:
        """Check an index, and get ready to search it. Its own model is loaded when an image first needs it.

        Args:
            model: The model that the images were embedded with. Milvus keeps none, so it needs this to embed.
        """
        index = cls(path, device, model=model)
        store = index._store
        store.read(store.gallery)
        if model is not None:
            store.read(lambda catalogue: store.check_model(catalogue.settings.model))
        return index

    def close(self) -> None:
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
        """Check the model, and describe the index.

        Returns:
            `count`, `labels`, `dim`, `preset`, its measured `recall`, `fingerprint` and `format_version`. An index
            with labels also has what it was `calibrated_on`, its `precision`, and the `threshold` for `known`.
        """
        return describe(self._store)

    def add(
        self, data: DataSource, *, prune: bool = False, label: str | None = None, split: str | None = None
    ) -> Changes:
        """Embed what is new or changed in DATA, and update the labels of the rest.

        Args:
            prune: Also drop what DATA once held and now lacks.
            label: Give every image this label.

        Returns:
            The counts `added`, `updated` and `removed`, and in `skipped` why any image could not be read.
        """
        store, processes = self._store, Processes.launched(self._device)

        def runner_of(name: str) -> Runner:
            runner = store.read(lambda _: store.runner(name))
            return runner if processes.count == 1 else Runner.of(store.load_model(name), processes)

        listing = Listing.read(data, split, label)
        return adding.add(lambda: store.writing(bulk=True), listing, prune, processes, runner_of)

    def add_image(
        self, image: ImageSource, label: str | None = None, id: str | None = None, meta: Mapping[str, str] | None = None
    ) -> str:
        """Add one image, of which the index keeps a copy, and return its id.

        Args:
            image: A path, a file's bytes, an open file or a PIL image.
            id: An image that was added under this id before is replaced whole. With no id, a file whose bytes the index
                already has is not added again: it takes the label and the columns, where they are given.
            meta: Its columns, for `where`.
        """
        store, copy = self._store, Copy.of(image, label, id, meta)
        with store.writing() as catalogue:
            runner = store.read(lambda _: store.runner(catalogue.settings.model))
            return copy.add_to(catalogue, lambda: copy.embedding(runner))

    def remove(self, *paths: StrPath, id: Names | None = None, label: Names | None = None) -> int:
        """Drop images by path or folder, by id and by label, and return how many. Your files stay."""
        with self._store.writing() as catalogue:
            rows = rows_to_remove(catalogue, paths, as_names(id), as_names(label))
            catalogue.delete(rows)
        return len(rows)

    def rebuild(
        self, model: ModelSource | None = None, *, preset: str | None = None, image_size: int | None = None
    ) -> None:
        """Move to another preset, which embeds nothing, or to another model. The ids stay."""
        self._store.rebuild(model, preset, image_size, Processes.launched(self._device))

    def copy(self, path: StrPath, *, preset: str = "auto") -> Self:
        """Copy the index to a new folder or collection, with no embedding, and return the copy."""
        store, copied = self._store, type(self)(path, self._device)
        copy_index(store, copied._store, preset)
        if not isinstance(copied._store, FolderStore):
            copied._store.given_model = store.folder if isinstance(store, FolderStore) else store.given_model
        return copied

    def calibrate(
        self, data: DataSource = None, precision: float = PRECISION, *, split: str | None = None
    ) -> dict[str, Any]:
        """Fit the results' `probability`, and set how sure the index must be to answer.

        Args:
            data: Labelled images that are not in the index, like the queries to come, unknown classes included.
                Without it the index uses its own images.
            precision: The share of the results with `known` that should be right.
            split: Of DATA. The default is its val split, or else its test split, or else all of it.

        Returns:
            `calibrated_on`, `precision` and `threshold`, as `info` has them.
        """
        require_between("precision", precision, 0.01, 0.9999)
        store, images = self._store, None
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
        """Name labelled queries, and measure the answers. A label that the index lacks counts as unknown.

        Args:
            split: Of DATA. The default is its test split, or else its val split, or else all of it.

        Returns:
            `top1` and `per_class`, over the classes that the index has; `unknown_auroc`, or None with no unknown query;
            `calibration_error`; the share `answered`, and its `precision`; the counts `queries`, `unknown`, `skipped`.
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
        """The `k` nearest images, or all if there are fewer, and the class that the image shows.

        Args:
            image: A path, a file's bytes, an open file, a PIL image or an embedding.
            box: Search for this part alone: left, top, right and bottom, in pixels.
            label: Search only among these labels.
            one_per_label: Keep only each label's best match.
            rerank: Order the first results again: by their vectors, with "reciprocal" or "qe", or by their images,
                with "patches", "keypoints", "sum", "mmd" or "emd".
            where: Search only the images whose columns have these values, such as `{"store": ["north", "east"]}`.
            exclude_self: If the image is in the index, answer as if it were not.
        """
        request, source = Request(k, Filter.of(label, where), one_per_label, rerank, exclude_self), rereadable(image)
        return self._answer([source] if box is None else queries.crops(source, [box]), request, [source])[0]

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
        """`query` for each image, in batches."""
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
        """`query` for each box of one image, which is read once."""
        request, source = Request(k, Filter.of(label, where), one_per_label, rerank, exclude_self), rereadable(image)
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
        """`query` for each row of (n, dim). The rows need not have unit length."""
        store, request = self._store, Request(k, Filter.of(label, where), one_per_label, None, exclude_self)

        def work(catalogue: Catalogue) -> list[Result]:
            return Answering(store, catalogue, request).to_vectors(queries.as_vectors(vectors, catalogue.settings.dim))

        return store.read(work)

    def _answer(self, asked: Sequence[Query], request: Request, origins: Sequence[Query]) -> list[Result]:
        store = self._store
        return store.read(lambda catalogue: Answering(store, catalogue, request).to_queries(asked, origins))
