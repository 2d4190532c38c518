"""`Index`, which joins a model, a store and recognition. Its docstrings are the manual's reference."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from .._console import some, warn
from .._data import Dataset, DataSource, ImageSource, Sample, as_text
from .._distributed import Processes
from .._embedding import OwnVectors, Runner, embed_samples
from .._errors import KSPDError, RequestError, require_between
from .._files import StrPath, absolute, is_address, require_unused
from .._models import ImageSize, ModelSource, OwnModel, Tensors
from .._recognition import PRECISION
from .._search import KEYPOINTS
from . import building, evaluation, exporting, rebuilding, retraining, teaching, undoing, upkeep
from .answering import Asked, answer
from .calibrating import fit_calibration
from .classes import Classes, as_class_table, rename, set_classes, with_every_class
from .folder import FolderStore
from .given_queries import GivenQueries
from .head import advice_on, hold_back
from .history import Journal, expire, history_of
from .listing import Listing
from .model import IndexModel, fingerprint_in, has_no_model, is_own
from .naming import Calibrated, Recogniser, keep_calibration, stored_calibration
from .records import Filter, Names, Where, as_names, checked_label
from .results import Changes, Result, matches_of, with_columns
from .search import (
    Box,
    Query,
    Request,
    as_vectors,
    embed,
    explain_why_none_pass,
    own_records,
    picture_of,
    regions,
    rerank_by_maps,
    rerank_by_vectors,
    rereadable,
    search,
)
from .store import Settings, Store
from .sync import Sync, in_chunks
from .verifying import Verifier

P = ParamSpec("P")
T = TypeVar("T")
AnyIndex = TypeVar("AnyIndex", bound="Index")
_FILES_CHECKED, _FILES_NAMED = 1_000_000, 100


def open_store(index: StrPath, device: str | None = None) -> Store:
    """Return the store for `index`, which is a folder or `milvus://HOST:PORT/NAME`."""
    if not is_address(index):
        return FolderStore(absolute(index), device)
    try:
        from .milvus import MilvusStore
    except ModuleNotFoundError as error:
        raise KSPDError(
            f"An index in Milvus needs {error.name}. Install it with: pip install 'kspd-retrieval[milvus]'"
        ) from error
    return MilvusStore(index.as_posix().replace(":/", "://", 1) if isinstance(index, Path) else str(index))


def dataset_of_index(root: Path) -> Dataset:
    with closing(open_store(root, "cpu")) as store:
        return store.read(exporting.as_dataset, store, root)


def reads(method: Callable[Concatenate[AnyIndex, P], T]) -> Callable[Concatenate[AnyIndex, P], T]:
    """Make a method see one state of the store. It runs again if a writer disturbs it."""

    @functools.wraps(method)
    def read(index: AnyIndex, /, *arguments: P.args, **options: P.kwargs) -> T:
        return index._store.read(functools.partial(method, index, *arguments, **options))

    return read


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
        store = open_store(path, device)
        self._name, self._device = store.name, device
        self._open: Store | None = store
        self._model = IndexModel(store, model, device)
        self._upkeep = upkeep.Upkeep(store, self._model)
        self._patience: float | None = None
        self._cached_recogniser: tuple[object, Recogniser] | None = None
        self._cached_classes: tuple[object, Classes] | None = None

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
        image_size: ImageSize | None = None,
    ) -> Self:
        """Embed images into a new index. Repeat the call to continue an interrupted build.

        Args:
            path: A new folder, or a Milvus address.
            data: The images: DATA, or a `.npz` file that `kspd embed` wrote with `model`. Or vectors of your own, for
                an index with no model: an array (n, dim), or a mapping or `.npz` file with `embeddings`, and perhaps
                `ids`, `labels` and columns.
            model: MODEL, by default ResNet-18. For a plain backbone, a head is chosen and fitted
                to these images and their labels, as `train` does on a frozen backbone.
            preset: The search method: "auto", "exact", "half", "hnsw", "ivf-sq", "ivf-pq", or a
                FAISS factory string.
            split: Index only this split of `data`, such as "train".
            device: As for `open`.
            image_size: For a plain backbone, the side of its input in pixels, or its height and
                width. The default suits the backbone and the shapes of the images.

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
        store, listing = index._store, Listing.read(data, split)
        built_with = building.build(store, listing, model, preset, image_size, Processes.launched(device))
        if isinstance(built_with, OwnModel):
            index._model.own = built_with
        elif not store.folder:
            index._model.given = built_with
        return index

    @classmethod
    def open(cls, path: StrPath, *, device: str | None = None, model: ModelSource | None = None) -> Self:
        """Open an index for searching. Its model is loaded when the first image needs it.

        Args:
            path: The index's folder, or its Milvus address.
            device: "cpu", "cuda", "cuda:N" or "mps". The default is a GPU if there is one.
            model: The MODEL that embedded the images. Only an index in Milvus, or of your own module, needs it.

        Returns:
            The open index.

        Raises:
            KSPDError: If the index is missing, damaged or unfinished, or was not built with `model`.

        Example:
            >>> index = kr.Index.open("indexes/photos", device="cpu")
        """
        index = cls(path, device, model=model)
        index._check(with_model=model is not None)
        return index

    @reads
    def _check(self, with_model: bool) -> None:
        store = self._store
        store.search(np.empty((0, store.state.settings.dim), np.float32), 1, Filter())  # This loads what it searches.
        if with_model:
            self._model.runner(store.state.settings.model)

    def close(self) -> None:
        """Release the index's resources. A `with` block does this when it ends.

        Example:
            >>> index.close()
        """
        if self._open is not None:
            self._upkeep.wait()
            self._open.close()
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._store.read(self._store.count)

    @property
    def _store(self) -> Store:
        if (store := self._open) is None:
            raise KSPDError(f"The index {self._name} has been closed. Open it again with Index.open.")
        return store

    @contextmanager
    def _changing(self, action: str, description: str = "", undoes: str | None = None) -> Iterator[Journal]:
        with self._store.writing(self._patience):
            yield Journal(self._store, action, description, undoes)
        self._upkeep.expire()

    def _classes(self) -> Classes:
        revision, cached = self._store.state.revision, self._cached_classes
        if cached is None or cached[0] != revision:
            cached = self._cached_classes = revision, Classes.read(self._store)
        return cached[1]

    def _recogniser(self) -> Recogniser:
        """Return what names the queries of the store's present state."""
        revision, cached = self._store.state.revision, self._cached_recogniser
        if cached is None or cached[0] != revision:
            # Until a writer stores a calibration, each reader fits its own.
            calibration = stored_calibration(self._store) or fit_calibration(self._store, PRECISION, None)
            cached = self._cached_recogniser = revision, Recogniser.of(self._store, calibration)
        return cached[1]

    @reads
    def _settings(self) -> Settings:
        return self._store.state.settings

    def info(self) -> dict[str, Any]:
        """Check the index's model, and describe the index.

        Returns:
            A dictionary with the keys of `kspd index info --json`. Among them are the `count` of
            images, how many of their files are `missing` and up to 100 `missing_files`, the number of `labels`, and the
            embedding's size `dim`.

        Raises:
            KSPDError: If the index or its model is damaged.

        Example:
            >>> info = index.info()
            >>> info["count"], info["labels"], info["preset"]
            (60, 5, 'exact')
        """
        self._upkeep.expire()
        return self._info(_FILES_CHECKED)

    @reads
    def _info(self, files_checked: int) -> dict[str, Any]:
        store = self._store
        settings, count = store.state.settings, store.count()
        if self._model.is_available:
            self._model.runner(settings.model)
        checked = [] if has_no_model(store) else store.sample(files_checked)
        missing = sorted(str(store.image_of(record)) for record in checked if not store.has_image(record))
        preset, recall = store.search_method()
        facts = {
            "count": count,
            "missing": round(len(missing) * count / max(1, len(checked))),
            "missing_files": missing[:_FILES_NAMED],
            "labels": store.count_classes(),
            "dim": settings.dim,
            "preset": preset,
            "recall": recall,
            "fingerprint": fingerprint_in(settings.model),
            "format_version": store.format_version,
        }
        return facts | self._recogniser().calibration.summary() if facts["labels"] else facts

    def add(
        self,
        data: DataSource,
        *,
        prune: bool = False,
        label: str | None = None,
        split: str | None = None,
        dry_run: bool = False,
        overwrite: bool = False,
    ) -> Changes:
        """Apply what has changed in `data` since it was last added. People's changes stay.

        The index refers to these files by their paths, and does not copy them. An image that a
        person has relabelled keeps that label, and one that a person has removed stays out.
        A small index that fitted its own head fits it again once it has grown by a quarter.

        Args:
            data: The images, as for `build`.
            prune: Also remove the images that were deleted from this folder, or from this table.
                Those that may only be on a disk that is not mounted stay.
            label: Give every image this label, as a person's correction.
            split: Add only this split of `data`.
            dry_run: Change nothing, and embed nothing. Return what would be done.
            overwrite: Let `data` win over people's changes to its images.

        Returns:
            An object with the counts `added`, `updated` and `removed`, and the count of the images
            that `kept` a person's change. Its list `conflicts` has a message for each image that
            both a person and `data` have changed, and `skipped` for each that could not be read.
            After a dry run, `planned` has a line for each change.

        Raises:
            KSPDError: If `data` cannot be read, or one of its ids belongs to another image.

        Example:
            >>> index.add("more")
            Changes(added=6, updated=0, removed=0, kept=0, conflicts=[], skipped=[])
        """
        store, processes = self._store, Processes.launched(self._device)
        listing, label = Listing.read(data, split), checked_label(label)
        if isinstance(listing.vectors, OwnVectors) and not listing.vectors.has_ids:
            raise KSPDError("These vectors would get the ids 0, 1 and so on again. Give `embeddings` with their `ids`.")
        if listing.root.resolve() == absolute(self._name).resolve():
            raise KSPDError(f"{self._name} cannot be added to itself. Give other DATA.")

        def rehearse() -> Changes:
            sync = Sync(store, listing, label, overwrite)
            sync.plan(prune)
            return sync.describe()

        if dry_run:
            return processes.from_main(store.read, rehearse)

        sync = Sync(store, listing, label, overwrite)
        with ExitStack() as writing:

            def begin() -> tuple[list[Sample], Settings]:
                shown = listing.root.name if isinstance(data, str | os.PathLike) else "a dataset"
                sync.writer = writing.enter_context(self._changing("add", f"Added {as_text(shown)}"))
                pending = sync.plan(prune)
                if pending and not listing.vectors:
                    self._model.runner(store.state.settings.model)  # A wrong model must stop it before any change.
                sync.edit()
                hold_back(store, listing.samples)
                return pending, store.state.settings

            pending, settings = processes.from_main(begin)
            if listing.vectors:
                chunks = listing.vectors.chunks(settings.dim)
            else:
                chunks = (
                    embed_samples(self._runner(settings, processes), pending, sync.changes.skipped)
                    if pending
                    else iter(())
                )
            for samples, vectors in in_chunks(chunks, building.IMAGES_IN_A_COMMIT):
                if processes.is_main:
                    sync.put(samples, vectors)
            changes = processes.from_main(sync.finish)
        if not listing.vectors:  # Their owner would have to embed all the images again.
            rebuilding.refit_if_outgrown(store, processes)
            if changes.added or changes.updated:
                processes.from_main(upkeep.describe_further, store, self._model, sync.written)
        processes.from_main(upkeep.catch_up, store, None if listing.vectors else self._model)
        if changes.added and (advice := processes.from_main(store.read, advice_on, store)):
            warn(advice)
        return changes

    def _runner(self, settings: Settings, processes: Processes) -> Runner:
        if processes.count == 1:
            return self._model.runner(settings.model)
        load = functools.partial(self._model.load, settings.model)  # Only the main process is inside a block.
        return Runner.of(load() if processes.is_main else self._store.read(load), processes)

    def add_image(
        self, image: ImageSource, label: str | None = None, id: str | None = None, meta: Mapping[str, str] | None = None
    ) -> str:
        """Add one image. The index keeps its own copy of it.

        Args:
            image: A path, a file's bytes, an open file or a PIL image.
            label: The image's class, new or existing.
            id: The image's id. If `add_image` has added an image with this id before, that one is
                replaced. Without an id, a file that the index already contains is not added
                twice: it gets this label and these columns.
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
        return self._add_photographs([teaching.Photograph.of(image, label, id, meta)])[0]

    def _add_photographs(self, photographs: Sequence[teaching.Photograph], description: str = "") -> list[str]:
        store = self._store
        while True:
            settings, vectors = self._embed(
                [each.content for each in photographs]
            )  # Other writers need not wait for this.
            with self._changing("teach", description) as journal:
                if store.state.settings.model != settings.model:
                    continue
                ids = [teaching.add_image(journal, *pair) for pair in zip(photographs, vectors, strict=True)]
            upkeep.describe_further(store, self._model, ids)
            self._upkeep.after_small_change()
            return ids

    @reads
    def _embed(self, images: Sequence[ImageSource]) -> tuple[Settings, np.ndarray]:
        settings = self._store.state.settings
        return settings, embed(images, self._model, settings)[0]

    def relabel(self, id: str, label: str | None) -> None:
        """Correct an image's label. A later `add` does not undo it.

        Args:
            id: The image's id, as in `Match.id`.
            label: Its class, new or existing. None takes its label away.

        Raises:
            KSPDError: If no image has that id.

        Example:
            >>> best = index.query("query.jpg").matches[0]
            >>> index.relabel(best.id, "Royal-Gala")
        """
        self._correct([str(id)], {"label": checked_label(label)})

    def _correct(self, ids: Sequence[str], columns: Mapping[str, object]) -> list[str]:
        with self._changing("relabel") as journal:
            changed = teaching.correct(journal, ids, columns)
        upkeep.describe_further(self._store, self._model, changed)
        self._upkeep.after_small_change()
        return changed

    def rename(self, old: str, new: str) -> int:
        """Give a class another label. In later DATA, the old label stands for the new one.

        Args:
            old: The class's label.
            new: Its new label. If a class already has it, the two are merged, and that one's columns win.

        Returns:
            The number of images that got the new label.

        Raises:
            KSPDError: If no image has the label `old`, or `new` is blank.

        Example:
            >>> index.rename("Royal-Gala", "Gala")
            12
        """
        old_label, new_label = checked_label(old), checked_label(new)
        if not old_label or not new_label:
            raise RequestError("A label cannot be blank. Give the class's present label, and then its new one.")
        with self._changing("rename") as journal:
            count = rename(journal, old_label, new_label)
        self._upkeep.after_small_change()
        return count

    def set_classes(self, table: StrPath | Mapping[str, Mapping[str, object]]) -> int:
        """Set the classes' columns. They come back in `Result.meta`, and `where` can filter on them.

        Classes and columns that the table lacks stay as they are. An empty cell takes a value away.

        Args:
            table: A table with a column `label` and one row for each class, or a mapping from labels to columns.

        Returns:
            The number of classes in the table.

        Raises:
            KSPDError: If the table cannot be read, or lists a class twice.

        Example:
            >>> index.set_classes({"Pink-Lady": {"price": "3.20"}})
            1
            >>> index.query("query.jpg").meta
            {'price': '3.20'}
        """
        given, store = as_class_table(table), self._store
        names = repr(next(iter(given.columns))) if len(given.columns) == 1 else f"{len(given.columns):,} classes"
        with self._changing("classes", f"Set the columns of {names}") as journal:
            labels, sizes = set_classes(journal, store, given), store.class_sizes()
        if empty := [label for label in labels if label not in sizes]:
            warn(f"No image has these labels yet. Their columns are kept: {some(empty)}.")
        return len(labels)

    @reads
    def classes(self) -> list[dict[str, Any]]:
        """List the classes, in the order of their labels.

        Returns:
            For each, its `label`, the `count` of its images, its columns as `meta`, and its `former_labels`.

        Example:
            >>> index.classes()[0]
            {'label': 'Golden-Delicious', 'count': 12, 'meta': {}, 'former_labels': []}
        """
        sizes = self._store.class_sizes()
        table = with_every_class(self._classes().table, sizes)
        former, labels = table.former_labels(), sorted(table.columns, key=lambda label: (label.casefold(), label))
        return [
            {
                "label": label,
                "count": sizes.get(label, 0),
                "meta": dict(table.columns[label]),
                "former_labels": former.get(label, []),
            }
            for label in labels
        ]

    def remove(self, *paths: StrPath, id: Names | None = None, label: Names | None = None) -> int:
        """Remove images from the index. Your own files are not deleted.

        A later `add` leaves them out. To bring them back, call `undo`, or give it `overwrite=True`.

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
        with self._changing("remove") as journal:
            count = teaching.remove(journal, paths, as_names(id), as_names(label))
        if count == 1 or self._patience is not None:  # A server's client should not wait for it.
            self._upkeep.after_small_change()
        else:
            upkeep.catch_up(self._store, self._model)
        return count

    def history(self) -> list[dict[str, Any]]:
        """List the changes of the last 30 days, the newest first.

        Returns:
            For each, its `id`, `time`, `origin`, `action`, `description`, the number of `images` that it changed,
            whether it is `undone`, and the id of the change that it `undoes`, if any.

        Example:
            >>> _ = index.remove(label="Royal-Gala")
            >>> index.history()[0]["description"]
            "Removed 12 images of 'Royal-Gala'"
        """
        self._upkeep.expire()
        return [change.summary(is_undone) for change, is_undone in self._store.read(history_of, self._store)]

    def undo(self, change: str | None = None) -> dict[str, Any]:
        """Take a change back. What later changes have touched stays as it is.

        Args:
            change: Its id. The default is the last change that is not undone, so each call goes one further back.
                To do a change again, undo its undoing.

        Returns:
            That change, as `history` lists it.

        Raises:
            KSPDError: If there is no such change, or later ones have replaced all of it.

        Example:
            >>> _ = index.remove(label="Royal-Gala")
            >>> index.undo()["action"], len(index)
            ('remove', 60)
        """
        store, ids = self._store, None
        undone = store.read(undoing.change_to_undo, store, None if change is None else str(change))
        if "model" in undone.details:
            rebuilding.rollback(store, self._model, Processes.single(self._device), undone)
            return undone.summary(is_undone=True)
        with self._changing("undo", undoes=undone.id) as journal:
            undoing.change_to_undo(store, undone.id)  # Another writer may have been quicker.
            if "precision" in undone.details:
                undoing.undo_calibration(journal, self._model, undone)
            else:
                ids = undoing.undo_contents(journal, self._model, undone)
        if ids is None:
            upkeep.draw_due_queries(store, self._model)
            like = store.read(Calibrated.read, store)._replace(precision=undone.details["precision"], is_held_out=False)
            upkeep.recalibrate(store, like=like)
        else:
            upkeep.describe_further(store, self._model, ids)
            self._upkeep.after_small_change()
        return undone.summary(is_undone=True)

    def clear_history(self) -> int:
        """Delete the history now, with the removed photographs that it keeps. Nothing in it can be undone afterwards.

        Returns:
            The number of changes that it had.

        Example:
            >>> index.clear_history()
            0
        """
        return expire(self._store, everything=True)

    def export(self, folder: StrPath) -> int:
        """Write the images, the tables, the vectors, a FAISS index and the model to a new folder, which is DATA.

        Args:
            folder: A new or empty folder.

        Returns:
            The number of images.

        Raises:
            KSPDError: If `folder` is in use, or the index is empty.

        Example:
            >>> index.export("exported")
            60
        """
        require_unused(target := absolute(folder))
        return self._store.read(exporting.export, self._store, self._model, target)

    def retrain(self, recipe: StrPath | None = None, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Learn from all that the index holds, and switch to the new model if it is no worse.

        The two are compared on scenes that neither has learned from. Others may search and teach meanwhile.

        Args:
            recipe: As for `kr.train`. By default the head is fitted again, on the index's own backbone.
            overrides: Keys of that recipe with new values.

        Returns:
            A dictionary with the `top1` of the `old` and the `new` model, the new one's `lead` as `mean`, `low` and
            `high`, the numbers of `queries` and `scenes`, and whether it was `promoted`.

        Raises:
            KSPDError: If too few photographs are new to the present model, or an image has gone.

        Example:
            >>> _ = index.calibrate("photos/test")
            >>> sorted(index.retrain())
            ['lead', 'new', 'old', 'promoted', 'queries', 'scenes']
        """
        processes = Processes.launched(self._device)
        if processes.count > 1:
            raise KSPDError("Retraining runs in one process. For more, `kspd train` on the index, and then `rebuild`.")
        if overrides and recipe is None:
            raise KSPDError("Settings need a recipe. Name one, such as cpu.")
        self._upkeep.wait()
        return retraining.retrain(self._store, self._model, recipe, overrides, processes)

    def rollback(self) -> None:
        """Return to the model before the present one. Every image and label stays, and is embedded again.

        Raises:
            KSPDError: If the index has had no other model, or an image has gone.

        Example:
            >>> before = index.info()["fingerprint"]
            >>> index.rebuild("resnet18", image_size=64)
            >>> index.rollback()
            >>> index.info()["fingerprint"] == before
            True
        """
        self._upkeep.wait()
        rebuilding.rollback(self._store, self._model, Processes.launched(self._device))

    def rebuild(
        self, model: ModelSource | None = None, *, preset: str | None = None, image_size: ImageSize | None = None
    ) -> None:
        """Switch to another preset or another model. The images keep their ids.

        Others may search and change the index meanwhile. Repeat the call to continue an
        interrupted rebuild.

        Args:
            model: Embed every image again with this MODEL. Without it, nothing is embedded.
            preset: The new search method, as for `build`.
            image_size: As for `build`.

        Raises:
            KSPDError: If the model or the preset cannot be used, or an image has gone.

        Example:
            >>> index.rebuild(preset="hnsw")
            >>> index.info()["preset"]
            'hnsw'
        """
        succession = rebuilding.Succession(self._model)
        rebuilding.rebuild(self._store, model, preset, image_size, Processes.launched(self._device), succession)
        if model is not None and is_own(self._store.read(building.facts_of, self._store)[0].model):
            self._model.use_own(model)

    def copy(self, path: StrPath, *, preset: str = "auto") -> Self:
        """Copy the index, with its ids, corrections and calibration. Nothing is embedded again.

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
        copied = type(self)(path, self._device)
        building.copy(self._store, self._model, copied._store, preset)
        if not copied._store.folder:  # It keeps no model, so it borrows ours.
            copied._model.given = self._store.folder or self._model.given
        copied._model.own = self._model.own
        return copied

    def calibrate(
        self, data: DataSource = None, precision: float = PRECISION, *, split: str | None = None
    ) -> dict[str, Any]:
        """Adjust `Result.probability` to your photographs, and set the threshold for `known`.

        Args:
            data: Labelled images that are not in the index, and that resemble your real queries.
                Include classes that the index lacks. The index keeps copies of them. Without `data`, it
                uses those that it has kept, or else its own images by scene, or synthetic views of them.
            precision: Of the results whose `known` is True, the share that should have the right label.
            split: Use only this split of `data`. The default is val, or else test, or else all.

        Returns:
            A dictionary of `calibrated_on`, whether `keypoints` verify the answers, the `precision` that was
            asked for, the `threshold` that a
            probability must reach for `known`, and under `expected` the `top1`, the `precision` and the
            share `answered` as they were measured.

        Raises:
            KSPDError: If the index has no labels, or `data` has none of its classes.

        Example:
            >>> index.calibrate("photos/test", precision=0.95)["calibrated_on"]
            'held-out images'
        """
        require_between("precision", precision, 0.01, 0.9999)
        store, listing = self._store, None
        if data is not None or split is not None:
            listing = Listing.of_queries(data, split, ("val", "test"))
        else:
            upkeep.draw_due_queries(store, self._model)
        settings, verifier = self._settings(), Verifier(store)
        calibration, given, copies = store.read(evaluation.calibrate, store, self._model, listing, precision, verifier)
        with self._changing("calibrate", f"Calibrated for a precision of {100 * precision:g}%") as journal:
            if store.state.settings.model != settings.model:
                raise KSPDError("The index was rebuilt with another model meanwhile. Nothing was changed. Try again.")
            undoing.replace_queries(journal, given if listing else GivenQueries.read(store), copies)
            previous = Calibrated.read(store)
            keep_calibration(store, calibration, previous.generation + 1)
        upkeep.suit_keypoints(store, verifier, previous.verifies)
        if calibration.shortfall:
            warn(calibration.shortfall)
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
        return self._assess(Listing.of_queries(data, split)).metrics()

    @reads
    def _assess(self, listing: Listing) -> evaluation.Assessment:
        return evaluation.assess(self._store, self._model, self._recogniser(), listing)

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
                "patches", "sum", "mmd" and "emd" read the matches' files again. "keypoints" also verifies the
                label, in an index that does not do so by itself.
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
        asked = [source] if box is None else regions(source, [box])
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
        parts = regions(source, boxes)
        return self._answer(parts, request, [source] * len(parts))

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
        return self._answer(vectors, Request(k, Filter.of(label, where), one_per_label, None, exclude_self))

    @reads
    def _answer(self, queries: Any, request: Request, origins: Sequence[Query] | None = None) -> list[Result]:
        """Embed, search, re-rank, verify and name.

        Args:
            origins: For each query, the image that it was cropped from, or else the query itself. Without them,
                `queries` is an array of vectors.
        """
        store = self._store
        settings, records = store.state.settings, self._classes()
        request = replace(request, only=records.widened(request.only)) if request.only else request
        maps: Tensors = {}
        if origins is None:
            vectors = as_vectors(queries, settings.dim)
        else:
            vectors, maps = embed(queries, self._model, settings, request.rerank)

        own = own_records(store, origins or [None] * len(vectors), vectors) if request.exclude_self else []
        found, neighbours = search(store, vectors, request, own)
        matches = matches_of(found)
        if request.only and matches and not any(matches) and store.count():
            explain_why_none_pass(store, request.only, records)

        for i, candidates in enumerate(matches if request.rerank not in (None, KEYPOINTS) else []):
            if candidates and maps:
                query = {name: batch[i : i + 1] for name, batch in maps.items()}
                candidates = rerank_by_maps(
                    store, self._model.runner(settings.model), str(request.rerank), query, candidates
                )
            elif candidates:
                candidates = rerank_by_vectors(store, str(request.rerank), vectors[i], candidates)
            matches[i] = candidates[: request.k]

        recogniser = self._recogniser()
        verifies = origins is not None and (recogniser.calibration.verified or request.rerank == KEYPOINTS)
        pictures = list(map(picture_of, queries)) if verifies else []
        results = answer(store, recogniser, Asked(vectors, pictures, own, matches, neighbours), request).results
        return with_columns(results, records.table.columns)
