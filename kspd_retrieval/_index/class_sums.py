"""Each class's number of images and the sum of their vectors.

Naming a query needs the class means. A store keeps these sums up to date, so that a query does not
have to read every vector of a class.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class ClassSums:
    """The sums of several classes.

    Attributes:
        labels: The classes, sorted.
        counts: The number of images in each class, (classes,).
        totals: The sum of each class's vectors, (classes, dim).
    """

    labels: Sequence[str]
    counts: np.ndarray
    totals: np.ndarray

    @classmethod
    def of(cls, images: Iterable[tuple[str | None, np.ndarray]], dim: int) -> Self:
        """Sum pairs of a label and a vector. Images without a label are ignored."""
        sums = RunningSums()
        for label, vector in images:
            sums.add(label, vector)
        labels = sorted(sums.counts)
        counts = np.array([sums.counts[label] for label in labels], np.int64)
        totals = np.array([sums.totals[label] for label in labels], np.float32)
        return cls(labels, counts, totals.reshape(len(labels), dim))


class RunningSums:
    """Accumulates a count and a sum of vectors for each label, in fp64."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self.totals: dict[str, np.ndarray] = {}

    def add(self, label: str | None, total: np.ndarray, count: int = 1) -> None:
        """Add `count` images whose vectors sum to `total`. Negate both to take images away."""
        if label is None:
            return
        if label not in self.counts:
            self.counts[label] = 0
            self.totals[label] = np.zeros(len(total))
        self.counts[label] += count
        self.totals[label] += total
