"""Copies a whole index from one store to another, without embedding anything."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from .._console import progress
from .catalogue import LOOK_AHEAD, Catalogue, Item
from .copies import file_name
from .store import Store


def _items_with_vectors(catalogue: Catalogue) -> Iterator[tuple[Item, np.ndarray]]:
    items = catalogue.all_items()
    while batch := list(islice(items, LOOK_AHEAD)):
        rows, vectors = catalogue.vectors(np.array([item.row for item in batch]))
        vector_of = dict(zip(rows.tolist(), vectors, strict=True))
        for item in batch:
            if item.row in vector_of:  # In Milvus, another writer may have removed it meanwhile.
                yield item, vector_of[item.row]


def _copy_item(old: Catalogue, new: Catalogue, item: Item, vector: np.ndarray) -> None:
    picture = old.picture_of(item)
    if old.is_copy(item):
        content = picture.read_bytes() if isinstance(picture, Path) else picture
        new.insert_copy(item._replace(path=file_name(content, item.id)), vector, content)
    else:
        new.insert(item._replace(path=bytes(picture)), vector)


def copy_index(source: Store, target: Store, preset: str) -> None:
    """Create an index in `target` with the images, ids, labels and calibration of `source`."""

    def work(old: Catalogue) -> None:
        settings = replace(old.settings, preset=preset)
        trained = old.trained_classes()
        with target.creating(settings, trained, lambda: source.load_model(settings.model)) as new:
            for item, vector in progress(_items_with_vectors(old), "Copying", settings.count):
                _copy_item(old, new, item, vector)
            if settings.calibration:
                new.set_damping(old.damping())
                new.settings.calibration = settings.calibration
                new.settings.uncalibrated = settings.uncalibrated

    source.read(work)
