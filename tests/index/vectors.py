"""Indexes of made-up vectors, which need no image."""

from pathlib import Path

import numpy as np

import kspd_retrieval as kr
from kspd_retrieval._models import fingerprint

DIM = 16
PRESETS = ["exact", "half", "hnsw", "ivf-sq", "ivf-pq", "IVF4,Flat"]


def vectors_of(numbers):
    rows = np.stack([np.random.default_rng(number).normal(size=DIM) for number in numbers])
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def around(classes, seed=0, noise=0.7):
    """A vector near each class's centre."""
    rows = vectors_of(classes) + noise * np.random.default_rng([seed, 1]).normal(size=(len(classes), DIM)) / DIM**0.5
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def label_of(number):
    return f"label{number % 7}"


def writer(model_folder):
    """A function that writes the `.npz` of some numbers, in which image n is /photos/n.jpg."""
    known = fingerprint(kr.load_model(model_folder))

    def write(file, numbers, **changes):
        arrays = {
            "embeddings": vectors_of(numbers),
            "paths": [f"/photos/{number}.jpg" for number in numbers],
            "labels": [label_of(number) for number in numbers],
            "format_version": 1,
            "fingerprint": known,
        }
        np.savez(file, **arrays | changes)
        return file

    return write


def number_of(match):
    return int(match.path.rpartition("/")[2].removesuffix(".jpg"))


def contents(index):
    return {number_of(match) for match in index.search(vectors_of([0]), 100_000)[0].matches}


def everything(index):
    """Return every image of an index as a match, by its path."""
    return {Path(match.path): match for match in index.search(np.ones((1, DIM)), 10_000)[0].matches}


def class_sums(index):
    """Return each class's size and the sum of its vectors."""
    sums = index._store.read(index._store.class_sums)
    return {label: (count, total) for label, count, total in zip(sums.labels, sums.counts, sums.totals, strict=True)}


class About(float):
    """A score that equals any other within rounding, also inside a tuple or a dictionary."""

    __hash__ = None

    def __eq__(self, other):
        return abs(self - other) < 1e-4
