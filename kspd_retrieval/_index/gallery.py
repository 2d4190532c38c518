"""The interface through which a store's images are searched."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .class_sums import ClassSums
from .results import Match


class Ranking(NamedTuple):
    """One query's matches, best first, and the row of each in the catalogue."""

    rows: list[int]
    matches: list[Match]

    def at(self, positions: Sequence[int] | np.ndarray) -> "Ranking":
        """Return the matches at these positions, in that order."""
        return Ranking([self.rows[i] for i in positions], [self.matches[i] for i in positions])

    def top(self, k: int) -> "Ranking":
        return Ranking(self.rows[:k], self.matches[:k])

    def best_of_each_label(self) -> "Ranking":
        """Return the first match of each label, and every match that has no label."""
        first_positions: dict[str | int, int] = {}
        for position, match in enumerate(self.matches):
            group = position if match.label is None else match.label
            first_positions.setdefault(group, position)
        return self.at(list(first_positions.values()))


class Gallery(ABC):
    """A gallery is the images that a query may match: a whole index, or what passes a filter.

    It can outlive the catalogue that it was created from, so each method takes a current
    catalogue, which must be of the same revision. Any thread may use it.
    """

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """Whether the filter lets no image pass."""

    @property
    @abstractmethod
    def is_exact(self) -> bool:
        """Whether a search with a larger k is sure to begin with the same matches."""

    @abstractmethod
    def contains(self, catalogue: Any, rows: np.ndarray) -> np.ndarray:
        """Return for each row of the index whether it is in the gallery."""

    @abstractmethod
    def class_sums(self, catalogue: Any, most_classes: int) -> ClassSums | None:
        """Return the class sums of the gallery's images.

        It may return None if there are more than `most_classes` classes, or too many images to
        read.
        """

    @abstractmethod
    def search(
        self,
        catalogue: Any,
        queries: np.ndarray,
        k: int,
        one_per_label: bool = False,
        left_out: np.ndarray | None = None,
    ) -> list[Ranking]:
        """Return each query's `k` best matches, or all matches if there are fewer.

        Args:
            queries: Unit vectors, (queries, dim).
            one_per_label: Keep only the best match of each label.
            left_out: For each query, a row that it must not match, or -1.
        """
