"""Each label's count and the sum of its vectors. A store keeps them, so that no query reads a whole class."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class ClassSums:
    """`counts` is (classes,) and `totals` is (classes, dim), in the order of the sorted `labels`."""

    labels: Sequence[str]
    counts: np.ndarray
    totals: np.ndarray

    @classmethod
    def of(cls, images: Iterable[tuple[str | None, np.ndarray]], dim: int) -> Self:
        """From each image's label and vector."""
        sums = RunningSums()
        for label, vector in images:
            sums.add(label, vector)
        labels = sorted(sums.counts)
        totals = np.array([sums.totals[label] for label in labels], np.float32).reshape(len(labels), dim)
        return cls(labels, np.array([sums.counts[label] for label in labels], np.int64), totals)


class RunningSums:
    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self.totals: dict[str, np.ndarray] = {}

    def add(self, label: str | None, total: np.ndarray, count: int = 1) -> None:
        if label is None:
            return
        if label not in self.counts:
            self.counts[label], self.totals[label] = 0, np.zeros(len(total))
        self.counts[label] += count
        self.totals[label] += total
