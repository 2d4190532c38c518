"""The ways to look into an index that the server and the pages need, and that are not public."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._data import DataSource, Sample, Synthetic
from .._embedding import Runner
from .._errors import RequestError
from .._files import digest_of
from .evaluation import Assessment
from .index import Index, reads
from .listing import Listing
from .model import fingerprint_in, has_no_model
from .naming import add_sampled_queries
from .records import Record
from .results import Match
from .search import images_of
from .store import Page, Settings
from .teaching import Photograph, image_with
from .undoing import change_to_undo
from .views import some_views

_SMALL_CLASS = 200


class BrowsableIndex(Index):
    def limit_waiting(self, seconds: float) -> None:
        """Let a change wait only this long for another writer."""
        self._patience = seconds

    @property
    def name(self) -> str:
        return self._name

    @property
    def folder(self) -> Path | None:
        return self._store.folder

    @property
    def given_model(self) -> str | None:
        """What another process must be given as --model."""
        return None if self.folder or not isinstance(self._model.given, str | Path) else str(self._model.given)

    def quick_info(self) -> dict[str, Any]:
        """Like `info`, but check only a sample of the files."""
        return self._info(10_000)

    def settings(self) -> Settings:
        return self._settings()

    @reads
    def has_model(self) -> bool:
        return not has_no_model(self._store)

    def correct(self, ids: Sequence[str], columns: Mapping[str, object]) -> list[str]:
        return self._correct(ids, columns)

    def undo_quickly(self, change: str | None) -> dict[str, Any]:
        """Like `undo`, but refuse a change of the model, which takes long."""
        undone = self._store.read(change_to_undo, self._store, change)
        if "model" in undone.details:
            raise RequestError(f"The change {undone.id} gave the index another model. Roll that back instead.")
        return self.undo(undone.id)

    def expire(self) -> None:
        self._upkeep.expire()

    def teach_queries(self, contents: Sequence[bytes], sampled: Sequence[bytes], label: str) -> list[str]:
        """Add photographs as one change. Those that are also in `sampled` are a random sample of the queries."""
        what = "a kept query" if len(contents) == 1 else f"{len(contents):,} kept queries"
        if sampled:
            self._store.write(add_sampled_queries, self._store, [str(digest_of(content)) for content in sampled])
        return self._add_photographs(
            [Photograph.of(each, label, None, None) for each in contents], f"Added {what} as {label!r}"
        )

    @reads
    def model(self) -> tuple[str, Runner]:
        """Return the name of the index's present model, for an `Embedding`, and its runner."""
        name = self._store.state.settings.model
        return name, self._model.runner(name)

    @reads
    def facts(self) -> dict[str, object]:
        """Return what a page must say of the index. Unlike `info`, this checks no file."""
        store, calibration = self._store, self._recogniser().calibration
        facts = {"images": store.count(), "classes": store.count_classes(), "search": store.search_method()[0]}
        facts["model's fingerprint"] = fingerprint_in(store.state.settings.model)
        if facts["classes"]:
            facts |= {"calibrated on": calibration.source, "precision asked for": calibration.precision}
            facts["threshold"] = round((calibration.verified or calibration).threshold, 5)
            facts["keypoints"] = "on" if calibration.verified else "off"
        return facts

    @reads
    def some_views(self) -> list[Synthetic]:
        return some_views(self._store)

    @reads
    def record(self, id: str) -> Record:
        return image_with(self._store, id)

    @reads
    def image(self, id: str) -> Path | bytes:
        return self._store.image_of(image_with(self._store, id))

    @reads
    def images_of(self, matches: Sequence[Match]) -> list[Path | bytes]:
        return images_of(self._store, matches)

    @reads
    def page(self, label: str | None, after: int, limit: int) -> Page:
        return self._store.page(after, limit, label)

    @reads
    def class_sizes(self) -> dict[str, int]:
        return self._store.class_sizes()

    @reads
    def examples(self, sizes: dict[str, int]) -> dict[str | None, str]:
        """Return the id of the first image of each class. Only small classes are read whole, all at once."""
        store = self._store
        records = store.find("label", [label for label, size in sizes.items() if size <= _SMALL_CLASS])
        for label in (label for label, size in sizes.items() if size > _SMALL_CLASS):
            records += store.page(limit=1, label=label).records
        return {record.label: record.id for record in reversed(records) if not record.removed}

    @reads
    def columns(self, name: str | None = None) -> Collection[str]:
        classes = self._classes()
        return self._store.columns(name) | (classes.columns if name is None else classes.values(name))

    @reads
    def labelled_images(self) -> tuple[list[Sample], dict[Path, np.ndarray]]:
        """Return the labelled images of an index in a folder, and their vectors by path."""
        store = self._store
        records = [record for page in store.pages() for record in page if record.label is not None]
        paths = [Path(record.path or store.image_of(record)) for record in records]  # type: ignore[arg-type]
        samples = [Sample(path, record.label) for path, record in zip(paths, records, strict=True)]
        return samples, dict(zip(paths, store.vectors([record.id for record in records]), strict=True))

    def assess(self, data: DataSource, split: str | None) -> Assessment:
        """Like `evaluate`, with each query's result."""
        return self._assess(Listing.of_queries(data, split))
