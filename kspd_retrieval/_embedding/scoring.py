"""Scores a descriptor on held-out scenes or classes, from nothing but the Gram matrix of a sample of images."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._pooling import unit
from .classifier import RIDGE_PENALTY
from .compression import WHITENING, damping_of

T = TypeVar("T")
_STANDARD_ERRORS = 2  # The lead that counts as clearly better.
_MOST_IMAGES = 1024
_IMAGES_OF_A_CLASS = (12, 32)  # Between these limits, a class gets an equal part of the sample.
_FEWEST_SCENES = 16
_FEWEST_UNSEEN_CLASSES = 4


def sample_to_score(targets: np.ndarray) -> np.ndarray:
    """Return the positions of a sample of images, taken class by class. Classes of one image are left out."""
    rng = np.random.default_rng(0)
    positions = rng.permutation(len(targets))
    class_ranks = rng.permutation(targets.max() + 1)[targets[positions]]
    by_class = np.argsort(class_ranks, kind="stable")
    _, class_starts = np.unique(class_ranks[by_class], return_index=True)

    each = np.clip(_MOST_IMAGES // len(class_starts), *_IMAGES_OF_A_CLASS)
    chosen = [positions[:0]]  # `concatenate` needs at least one array.
    for members in np.split(positions[by_class], class_starts[1:]):
        if len(members) > 1:
            chosen.append(members[:each])
    return np.concatenate(chosen)[:_MOST_IMAGES]


def _has_positive(targets: Tensor, scenes: Tensor) -> Tensor:
    """Return whether each image's class also has an image in another scene."""
    return ((targets[:, None] == targets) & (scenes[:, None] != scenes)).any(1)


def left_out_margins(gram: Tensor, targets: Tensor, scenes: Tensor) -> Tensor:
    """Score how confidently each image is classified by a ridge regression on all the other scenes.

    Args:
        gram: (n, n), the inner products between the images.
        targets, scenes: (n,), the number of each image's class, and of its scene.

    Returns:
        (n,), from -1 for confidently wrong to 1 for confidently right.
    """
    one_hot = torch.nn.functional.one_hot(targets).to(gram)
    penalty = RIDGE_PENALTY * gram.diag().mean() + 1e-12
    inverse = torch.linalg.inv(gram + penalty * torch.eye(len(gram)).to(gram))
    # This is the closed form of ridge regression's predictions for a group that is left out.
    scores = one_hot - torch.linalg.solve(inverse * (scenes[:, None] == scenes), inverse @ one_hot)
    is_own_class = one_hot > 0
    best_other = scores.masked_fill(is_own_class, -torch.inf).amax(1)
    margins = scores[is_own_class] - best_other
    return (margins / margins.std().clamp_min(1e-12)).mul(4).tanh()


def _average_precisions(vectors: Tensor, targets: Tensor, scenes: Tensor) -> Tensor:
    """Return each image's MAP@R, when it is the query and the other scenes are the gallery."""
    is_searched = scenes[:, None] != scenes
    order = (vectors @ vectors.T).masked_fill(~is_searched, -torch.inf).argsort(1, descending=True)
    hits = ((targets[:, None] == targets) & is_searched).gather(1, order)
    positives = hits.sum(1)
    ranks = torch.arange(1, len(targets) + 1, device=targets.device)
    precisions = hits.cumsum(1) / ranks
    is_counted = hits & (ranks <= positives[:, None])
    return (precisions * is_counted).sum(1) / positives.clamp_min(1)


def new_class_precisions(gram: Tensor, targets: Tensor, scenes: Tensor, whitening: float) -> Tensor:
    """Score how well each image is retrieved when its class was not used in the fit.

    The classes are split in two halves. Each half is searched under the damping that was fitted to
    the other half. The tensors are as in `left_out_margins`.

    Returns:
        (n,), each image's MAP@R within its own half.
    """
    precisions = gram.new_zeros(len(gram))
    jitter = (1e-6 * gram.diag().mean() + 1e-12) * torch.eye(len(gram)).to(gram)
    for is_fitted in (targets % 2 == 0, targets % 2 == 1):
        # The rows of a Cholesky factor are coordinates for the images. With the fitted images
        # first, the first `count` columns are their span, and the others lie outside it.
        count = int(is_fitted.sum())
        order = is_fitted.int().argsort(descending=True, stable=True)
        coordinates = torch.linalg.cholesky(gram[order][:, order] + jitter)

        fitted = coordinates[:count, :count]
        fitted_targets = targets[is_fitted]
        same_class = (fitted_targets[:, None] == fitted_targets).to(gram)
        class_means = (same_class / same_class.sum(1, keepdim=True)) @ fitted
        within = fitted - class_means
        damping = damping_of(within.T @ within, whitening)

        inside, outside = coordinates[count:].split([count, len(gram) - count], 1)
        held_out = torch.cat([inside @ damping, outside], 1)
        precisions[~is_fitted] = _average_precisions(unit(held_out), targets[~is_fitted], scenes[~is_fitted]).to(gram)
    return precisions


class Verdict(NamedTuple):
    """A score for each scene, where higher is better, and a figure for people: the top-1, or the MAP@R."""

    by_scene: Tensor
    figure: float


class Judge:
    """Gives the verdict on a Gram matrix of images with these `targets` and `scenes`.

    With `unseen`, it judges the search among new classes, and otherwise the naming of these classes in new scenes.
    """

    def __init__(self, targets: np.ndarray, scenes: np.ndarray, unseen: bool) -> None:
        classes, renumbered = np.unique(targets, return_inverse=True)
        self._targets, self._scenes, self._unseen = torch.from_numpy(renumbered), torch.from_numpy(scenes), unseen
        self._is_counted = _has_positive(self._targets, self._scenes)
        self._in_scene = (self._scenes[self._is_counted].unique()[:, None] == self._scenes) & self._is_counted
        count = len(self._in_scene)
        self.has_enough = len(classes) >= (_FEWEST_UNSEEN_CLASSES if unseen else 2) and count >= _FEWEST_SCENES
        self.basis = f"MAP@R in {len(classes):,} held-out classes" if unseen else f"Top-1 in {count:,} held-out scenes"

    def __call__(self, gram: Tensor) -> Verdict:
        targets, scenes = self._targets.to(gram.device), self._scenes.to(gram.device)
        if self._unseen:
            scores = outcomes = new_class_precisions(gram, targets, scenes, WHITENING).cpu()
        else:
            scores = left_out_margins(gram, targets, scenes).cpu()
            outcomes = (scores > 0).double()
        return Verdict(self._in_scene.to(scores) @ scores, outcomes[self._is_counted].mean().item())


def clearly_best(verdicts: Mapping[T, Verdict]) -> T:
    """Return the best candidate that beats the first one by more than chance, or else the first."""
    best, *others = verdicts
    baseline, best_gain = verdicts[best].by_scene, 0.0
    for candidate in others:
        gains = verdicts[candidate].by_scene - baseline
        gain = gains.mean().item()
        if gain > max(best_gain, _STANDARD_ERRORS * gains.std().item() / len(gains) ** 0.5):
            best, best_gain = candidate, gain
    return best
