"""Copying an index from one store to another, with no embedding."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from .._console import progress
from .catalogue import LOOK_AHEAD, Catalogue, Item
from .copies import file_name
from .store import Store


def _with_vectors(catalogue: Catalogue) -> Iterator[tuple[Item, np.ndarray]]:
    items = catalogue.all_items()
    while part := list(islice(items, LOOK_AHEAD)):
        rows, vectors = catalogue.vectors(np.array([item.row for item in part]))
        vector_of = dict(zip(rows.tolist(), vectors, strict=True))
        yield from ((item, vector_of[item.row]) for item in part if item.row in vector_of)


def _copy_item(old: Catalogue, new: Catalogue, item: Item, vector: np.ndarray) -> None:
    if old.is_copy(item):
        picture = old.picture_of(item)
        content = picture.read_bytes() if isinstance(picture, Path) else picture
        new.insert_copy(item._replace(path=file_name(content, item.id)), vector, content)
    else:
        new.insert(item._replace(path=bytes(old.picture_of(item))), vector)


def copy_index(source: Store, target: Store, preset: str) -> None:
    """The images with their ids, labels and columns, and the calibration."""

    def work(old: Catalogue) -> None:
        like = replace(old.settings, preset=preset)
        with target.creating(like, old.trained_classes(), lambda: source.load_model(like.model)) as new:
            for item, vector in progress(_with_vectors(old), "Copying", like.count):
                _copy_item(old, new, item, vector)
            if like.calibration:
                new.set_damping(old.damping())
                new.settings.calibration, new.settings.uncalibrated = like.calibration, like.uncalibrated

    source.read(work)
