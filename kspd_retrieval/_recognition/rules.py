"""The rules that score a class for a query, and turn the scores into probabilities."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from .scores import ClassSums, Shortlist

# From this cosine up, a stored image adds to its class's cosine. So a copy of a photograph takes its label.
_COPY_FROM = 0.95
_COPY_BONUS = 3.0


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.sqrt(np.einsum("nd,nd->n", rows, rows).clip(1e-12))[:, None]


def class_terms(sizes: np.ndarray, is_learned: np.ndarray) -> np.ndarray:
    """Return what `Rule.biases` multiplies, with one more axis of four values than the arguments have."""
    smallness = sizes.clip(1) ** -0.5
    return np.stack([np.ones_like(smallness), ~is_learned, is_learned * smallness, ~is_learned * smallness], -1)


def probabilities_of(scores: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Return a softmax over each row of `scores`, (queries, classes), and its `others`, without the others' shares."""
    everything = np.column_stack([scores, *others])
    odds = np.exp(everything - everything.max(1, keepdims=True))
    return odds[:, : scores.shape[1]] / odds.sum(1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Rule:
    """Scores a class of n images, whose mean vector is m, for the query q. "None of the classes" scores 0.

        sharpness · cos(q, m) + b₀ + b₂/√n           if the model learned the class
        sharpness · cos(q, m) + b₀ + b₁ + b₃/√n      if it did not

    It adds `trust` times the support that keypoints give the class. The default gives plain cosines.
    docs/mathematics.md has the reasons, under "Choosing a query's label".

    Attributes:
        centre: What all the embeddings have in common, if that is much. It is subtracted from q and m.
    """

    sharpness: float = 1.0
    biases: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    centre: np.ndarray | None = None
    trust: float = 0.0

    def prepared(self, vectors: np.ndarray) -> np.ndarray:
        """Return the queries, (queries, dim), as `layer` takes them."""
        return vectors if self.centre is None else _unit(vectors - self.centre)

    def layer(self, sums: "ClassSums", is_learned: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores' weights, (classes, dim), and biases, (classes,)."""
        return self.sharpness * _unit(self.prepared(sums.means)), class_terms(sums.counts, is_learned) @ self.biases

    def copy_bonus(self, cosines: np.ndarray) -> np.ndarray:
        """Return what stored images with these cosines to the query add to their classes' scores."""
        spread = 1.0 if self.centre is None else max(1e-4, 1 - float(self.centre @ self.centre))
        closeness = 1 - (1 - cosines) / (spread * (1 - _COPY_FROM))
        return self.sharpness * _COPY_BONUS * np.square(np.square(closeness.clip(0, 1)))

    def probabilities(self, shortlist: "Shortlist") -> np.ndarray:
        """Return each shortlisted class's probability. What a row lacks of 1 is the probability that none is right."""
        return probabilities_of(shortlist.scores, shortlist.rival, np.zeros(len(shortlist.rival)))


@dataclass(frozen=True, eq=False, kw_only=True)
class DampedRule(Rule):
    """The rule of the calibrations that format versions 1 and 2 stored, which hold until the next calibration.

    Attributes:
        damping: The matrix D, (directions, dim). A class mean m is damped as m - DᵀDm.
        adjustments: The logarithms of the sharpness among the classes and against "none", and then the offset of
            "none" and its slopes in the crowding and in 1/√n.
    """

    damping: np.ndarray
    adjustments: tuple[float, ...]

    def layer(self, sums: "ClassSums", is_learned: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means = sums.means
        damped = means - (means @ self.damping.T) @ self.damping
        damped /= np.sqrt(np.vecdot(means, damped).clip(1e-12))[:, None]
        biases = 2.4 * sums.counts.clip(1) ** -0.5 + 0.8 * np.linalg.norm(means, axis=1)
        return 20.3 * _unit(means) - 11.0 * means + 16.9 * damped, biases

    def copy_bonus(self, cosines: np.ndarray) -> np.ndarray:
        return 40 * (10 * cosines - 9).clip(0) ** 4

    def probabilities(self, shortlist: "Shortlist") -> np.ndarray:
        among, against_none = np.exp(self.adjustments[:2])
        offset, crowding_slope, smallness_slope = self.adjustments[2:]
        none = 6.5 + offset + 5.6 * shortlist.crowding + crowding_slope * (shortlist.crowding - 0.4)
        none += smallness_slope * (shortlist.sizes[:, 0] ** -0.5 - 0.3)
        best = np.nan_to_num(shortlist.scores[:, 0], neginf=0)
        others = among * (shortlist.rival - best), against_none * (none - best)
        return probabilities_of(among * (shortlist.scores - best[:, None]), *others)
