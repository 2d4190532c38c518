"""Chooses the share of each part of the descriptor: the earlier stage, the last stage, the token.

Each candidate is scored on held-out scenes or classes. The scores need only the Gram matrix of a
sample of images, so trying a candidate does not need another pass over their descriptors.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._data import View
from .._models import shares_of
from .._pooling import unit
from .classifier import RIDGE_PENALTY
from .compression import damping_of
from .fitting import fitting_device
from .runner import Outputs, Runner

# The candidates. The first of each is kept unless another is clearly better.
_TOKEN_SHARES = (0.5, 0.25, 0.75, 1.0)  # At 1, the embedding comes from the token alone.
_EARLIER_SHARES = (0.5, 0.1, 0.25, 0.75)
_STANDARD_ERRORS = 2  # The lead that counts as clearly better.

_MOST_IMAGES = 1024
_MOST_IMAGES_OF_A_CLASS = 32
_FEWEST_SCENES = 16
_FEWEST_UNSEEN_CLASSES = 4


def sample_to_weigh(views: Sequence[View], targets: np.ndarray) -> np.ndarray:
    """Return the positions of a sample of views, taken class by class in a random order.

    Classes with only one image are left out. So are mirrored views, since a held-out image would
    be recognised from its own mirror image.
    """
    rng = np.random.default_rng(0)
    positions = rng.permutation(np.flatnonzero([not view.flip for view in views]))
    class_ranks = rng.permutation(targets.max() + 1)[targets[positions]]
    by_class = np.argsort(class_ranks, kind="stable")
    _, class_starts = np.unique(class_ranks[by_class], return_index=True)

    chosen = [positions[:0]]  # `concatenate` needs at least one array.
    for members in np.split(positions[by_class], class_starts[1:]):
        if len(members) > 1:
            chosen.append(members[:_MOST_IMAGES_OF_A_CLASS])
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


def _clearly_best(candidates: Sequence[float], score: Callable[[float], Tensor]) -> float:
    """Return the best candidate that beats the first one by more than chance, or else the first."""
    first, *others = candidates
    baseline = score(first)
    best = first
    best_gain = 0.0
    for candidate in others:
        gains = score(candidate) - baseline
        gain = gains.mean().item()
        standard_error = gains.std().item() / len(gains) ** 0.5
        if gain > max(best_gain, _STANDARD_ERRORS * standard_error):
            best = candidate
            best_gain = gain
    return best


def best_shares(parts: Sequence[Tensor], stages: int, score: Callable[[Tensor], Tensor]) -> list[float]:
    """Return a share for each part. The stages are balanced first, and then the token.

    Args:
        parts: The sample's descriptors (n, size) for each stage, and then for any token.
        stages: How many of the parts are stages.
        score: Maps a Gram matrix (n, n) to a score for each scene, where higher is better.
    """
    grams = torch.stack([part @ part.T for part in parts])

    def score_of(earlier: float, token: float | None) -> Tensor:
        shares = grams.new_tensor(shares_of(stages, earlier, token))
        return score(torch.tensordot(shares, grams, dims=1))

    earlier = _EARLIER_SHARES[0]
    token = _TOKEN_SHARES[0] if len(parts) > stages else None
    if stages == 2:
        earlier = _clearly_best(_EARLIER_SHARES, lambda share: score_of(share, token))
    if token is not None:
        token = _clearly_best(_TOKEN_SHARES, lambda share: score_of(earlier, share))
    return shares_of(stages, earlier, token)


@torch.no_grad()
def weigh_parts(
    runner: Runner, views: Sequence[View], targets: np.ndarray, scenes: np.ndarray, whitening: float, unseen: bool
) -> None:
    """Set the neck's `shares`, if it has them and there are enough images and classes.

    The arguments are those of `fit_to_classes`.
    """
    neck = runner.model.neck
    if neck.shares is None:
        return
    chosen = sample_to_weigh(views, targets)
    if len(chosen) < _FEWEST_SCENES:
        return
    batches = runner.run_checked([views[i] for i in chosen], ["descriptor"], "Weighing")
    found = Outputs.joined(batches)
    found_targets = torch.from_numpy(targets[chosen[found.positions]])
    classes, renumbered = found_targets.unique(return_inverse=True)
    device = fitting_device(runner.model)
    renumbered, found_scenes = renumbered.to(device), torch.from_numpy(scenes[chosen[found.positions]]).to(device)
    is_counted = _has_positive(renumbered, found_scenes)
    in_scene = (found_scenes[is_counted].unique()[:, None] == found_scenes) & is_counted
    if len(classes) < (_FEWEST_UNSEEN_CLASSES if unseen else 2) or len(in_scene) < _FEWEST_SCENES:
        return

    descriptors = found.tensors["descriptor"].to(runner.processes.device)
    neck.fit_statistics(descriptors)
    parts = [part.to(device).double() for part in neck.normalised(descriptors)]

    def score(gram: Tensor) -> Tensor:
        if unseen:
            return in_scene.to(gram) @ new_class_precisions(gram, renumbered, found_scenes, whitening)
        return in_scene.to(gram) @ left_out_margins(gram, renumbered, found_scenes)

    shares = runner.processes.from_main(lambda: best_shares(parts, neck.stages, score))
    neck.shares.copy_(torch.tensor(shares))
