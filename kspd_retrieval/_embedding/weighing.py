"""The share of each stage and of the token in the embedding, chosen on held-out images or classes.

Everything here works on inner products between a sample's images, so a candidate share costs no pass over descriptors.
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

# The first of each holds unless another is clearly better. At 1, the token is all there is.
_TOKEN_SHARES, _EARLIER_SHARES = (0.5, 0.25, 0.75, 1.0), (0.5, 0.1, 0.25, 0.75)
_IMAGES, _IMAGES_OF_A_CLASS = 1024, 32
_FEWEST_IMAGES, _FEWEST_UNSEEN_CLASSES = 16, 4
_STANDARD_ERRORS = 2


def sample_to_weigh(views: Sequence[View], targets: np.ndarray) -> np.ndarray:
    """The positions of some whole classes' images. A mirrored view would give its original away, so none is taken."""
    rng = np.random.default_rng(0)
    positions = rng.permutation(np.flatnonzero([not view.flip for view in views]))
    class_order = rng.permutation(targets.max() + 1)[targets[positions]]
    by_class = np.argsort(class_order, kind="stable")
    _, starts = np.unique(class_order[by_class], return_index=True)
    classes = [members[:_IMAGES_OF_A_CLASS] for members in np.split(positions[by_class], starts[1:])]
    return np.concatenate([positions[:0], *(members for members in classes if len(members) > 1)])[:_IMAGES]


def left_out_margins(gram: Tensor, targets: Tensor) -> Tensor:
    """For each image, how surely a ridge regression on all the others names it: from -1 for surely wrong, to 1."""
    wanted = torch.nn.functional.one_hot(targets).to(gram)
    penalty = RIDGE_PENALTY * gram.diag().mean() + 1e-12
    inverse = torch.linalg.inv(gram + penalty * torch.eye(len(gram)).to(gram))
    scores = wanted - (inverse @ wanted) / inverse.diag()[:, None]
    margins = scores[wanted > 0] - scores.masked_fill(wanted > 0, -torch.inf).amax(1)
    return (margins / margins.std().clamp_min(1e-12)).mul(4).tanh()


def _average_precisions(vectors: Tensor, targets: Tensor) -> Tensor:
    """Each image's MAP@R, searching among the others."""
    order = (vectors @ vectors.T).fill_diagonal_(-torch.inf).argsort(1, descending=True)[:, :-1]
    hits = targets[order] == targets[:, None]
    positives, ranks = hits.sum(1), torch.arange(1, len(targets), device=targets.device)
    return (hits.cumsum(1) / ranks * (hits & (ranks <= positives[:, None]))).sum(1) / positives.clamp_min(1)


def new_class_precisions(gram: Tensor, targets: Tensor, whitening: float) -> Tensor:
    """Each image's MAP@R within its half of the classes, under the whitening that the other half gives."""
    precisions = gram.new_zeros(len(gram))
    for fitted in (targets % 2 == 0, targets % 2 == 1):
        # Coordinates in which the fitted images come first, and the others keep what lies outside their span.
        order = fitted.int().argsort(descending=True, stable=True)
        jitter = (1e-6 * gram.diag().mean() + 1e-12) * torch.eye(len(gram)).to(gram)
        coordinates, count = torch.linalg.cholesky(gram[order][:, order] + jitter), int(fitted.sum())
        known, numbers = coordinates[:count, :count], targets[fitted]
        same = (numbers[:, None] == numbers).to(gram)
        within = known - (same / same.sum(1, keepdim=True)) @ known
        inside, outside = coordinates[count:].split([count, len(gram) - count], 1)
        held_out = torch.cat([inside @ damping_of(within.T @ within, whitening), outside], 1)
        precisions[~fitted] = _average_precisions(unit(held_out), targets[~fitted]).to(gram)
    return precisions


def _clearly_best(candidates: Sequence[float], score: Callable[[float], Tensor]) -> float:
    """Of those that beat the first candidate by more than chance, the best; or else the first."""
    first, *others = candidates
    usual, best, best_gain = score(first), first, 0.0
    for candidate in others:
        gains = score(candidate) - usual
        gain, error = gains.mean().item(), gains.std().item() / len(gains) ** 0.5
        if gain > max(best_gain, _STANDARD_ERRORS * error):
            best, best_gain = candidate, gain
    return best


def best_shares(parts: Sequence[Tensor], stages: int, score: Callable[[Tensor], Tensor]) -> list[float]:
    """For the `stages` first parts, and a token if one follows. `score` rates each image from the Gram matrix."""
    grams = torch.stack([part @ part.T for part in parts])

    def score_of(earlier: float, token: float | None) -> Tensor:
        return score(torch.tensordot(grams.new_tensor(shares_of(stages, earlier, token)), grams, dims=1))

    earlier, token = _EARLIER_SHARES[0], _TOKEN_SHARES[0] if len(parts) > stages else None
    if stages == 2:
        earlier = _clearly_best(_EARLIER_SHARES, lambda share: score_of(share, token))
    if token is not None:
        token = _clearly_best(_TOKEN_SHARES, lambda share: score_of(earlier, share))
    return shares_of(stages, earlier, token)


@torch.no_grad()
def weigh_parts(runner: Runner, views: Sequence[View], targets: np.ndarray, whitening: float, unseen: bool) -> None:
    """Set the neck's `shares`, where it has them and there are enough images. See `fit_to_classes`."""
    neck, chosen = runner.model.neck, sample_to_weigh(views, targets)
    if neck.shares is None or len(chosen) < _FEWEST_IMAGES:
        return
    found = Outputs.joined(runner.run_checked([views[i] for i in chosen], ["descriptor"], "Weighing"))
    classes, numbers = torch.from_numpy(targets[chosen[found.positions]]).unique(return_inverse=True)
    if len(classes) < (_FEWEST_UNSEEN_CLASSES if unseen else 2):
        return
    descriptors, device = found.tensors["descriptor"].to(runner.processes.device), fitting_device(runner.model)
    neck.fit_statistics(descriptors)
    parts = [part.to(device).double() for part in neck.normalised(descriptors)]

    def score(gram: Tensor) -> Tensor:
        if unseen:
            return new_class_precisions(gram, numbers.to(device), whitening)
        return left_out_margins(gram, numbers.to(device))

    neck.shares.copy_(torch.tensor(runner.processes.from_main(lambda: best_shares(parts, neck.stages, score))))
