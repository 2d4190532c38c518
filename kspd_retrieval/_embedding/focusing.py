"""Learns where to look: the focus under which a class is best recognised in a scene that the classifier never saw.

The shelf behind a product identifies it only within one burst, so this focus turns away from it. KSPD's own gradient
would be slow. A small bilinear descriptor stands in for it, under a ridge regression that is solved at every step.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from .._data import deal_folds
from .._models import LearnedFocus, cues_of, weights_from
from .._pooling import local_descriptors, unit
from .classifier import RIDGE_PENALTY

_MOST_POSITIONS = 324  # A finer grid is thinned out.
_CUES, _CHANNELS = 128, 32  # The principal directions that are kept, to judge a position and to describe an image.
_FOLDS = 3
_STEPS = 30
_RATE, _RATE_OF_SCALARS = 0.05, 0.08
_PENALTY = 0.1  # On the squared length of the coefficients, divided by the number of scenes.
_MARGIN = 8.0


def _by_position(maps: Tensor) -> Tensor:
    """Return an even choice of the positions of `maps`, (B, C, H, W), as (B, positions, C)."""
    step = int(np.ceil((maps.shape[2] * maps.shape[3] / _MOST_POSITIONS) ** 0.5))
    return local_descriptors(maps[:, :, step // 2 :: step, step // 2 :: step])


def _leading(rows: Tensor, count: int) -> Tensor:
    """Return the leading directions of the rows' second moments, as columns."""
    return torch.linalg.eigh((rows.T @ rows).double()).eigenvectors.flip(1)[:, :count].to(rows)


@dataclass(frozen=True)
class FocusLearner:
    """A small copy of the images' feature maps, from which a focus is learned.

    Attributes:
        cues: (images, positions, k + 2). The descriptors are given along `axes`, (channels, k).
        values: (images, positions, m), the descriptors that the stand-in pools.
    """

    cues: Tensor
    values: Tensor
    axes: Tensor

    @classmethod
    def read(cls, some_maps: Tensor, batches: Iterable[Tensor]) -> Self:
        """Reduce the `batches` of maps, along directions that are taken from `some_maps`."""
        units = _by_position(cues_of(some_maps))[..., :-2].flatten(0, 1)
        centred = units - units.mean(0)
        axes = _leading(centred, _CUES)
        axes = axes / (centred @ axes).square().sum(1).mean().sqrt().clamp_min(1e-6)
        channels = _leading(_by_position(some_maps).flatten(0, 1), _CHANNELS)
        cues, values = [], []
        for maps in batches:
            whole = _by_position(cues_of(maps))
            cues.append(torch.cat([whole[..., :-2] @ axes, whole[..., -2:]], 2))
            values.append(_by_position(maps) @ channels)
        return cls(torch.cat(cues), torch.cat(values), axes)

    def learn(self, targets: np.ndarray, scenes: np.ndarray) -> Tensor:
        """Return a `LearnedFocus`'s coefficients, given the number of each image's class and scene."""
        cues, values, device = self.cues, self.values, self.cues.device
        _, classes = np.unique(targets, return_inverse=True)
        folds = deal_folds(classes, scenes, _FOLDS)
        asked = [torch.from_numpy(folds == fold).to(device) for fold in np.unique(folds[folds >= 0])]
        labels = torch.from_numpy(classes).to(device)
        upper = torch.ones(values.shape[2], values.shape[2], dtype=torch.bool, device=device).triu().flatten()

        direction = cues.new_zeros(self.axes.shape[1], requires_grad=True)
        scalars = LearnedFocus(0).coefficients.to(cues).requires_grad_()
        optimizer = torch.optim.Adam([direction], _RATE)
        optimizer.add_param_group({"params": [scalars], "lr": _RATE_OF_SCALARS})
        with torch.enable_grad():
            for _ in range(_STEPS if asked else 0):
                weights = weights_from((cues @ torch.cat([direction, scalars]))[:, None, :, None])[:, 0]
                products = unit(((values * weights.square()).mT @ values).flatten(1)[:, upper])
                descriptors = unit(products * (products.square() + 1e-8).pow(-0.25))  # A smooth signed square root.
                loss = _held_out_loss(descriptors - descriptors.mean(0), labels, asked)
                optimizer.zero_grad()
                (loss + _PENALTY / len(set(scenes)) * direction.square().sum()).backward()
                optimizer.step()
        return torch.cat([self.axes @ direction, scalars]).detach()


def _held_out_loss(descriptors: Tensor, labels: Tensor, asked: list[Tensor]) -> Tensor:
    """Return the cross-entropy of the images of each mask in `asked`, under a ridge regression on the others."""
    gram = descriptors @ descriptors.T
    gram = gram / gram.diag().mean().clamp_min(1e-12)
    one_hot = nn.functional.one_hot(labels).to(gram)
    losses = []
    for is_asked in asked:
        columns = gram[:, ~is_asked]
        system = columns[~is_asked] + RIDGE_PENALTY * torch.eye(columns.shape[1]).to(gram)
        scores = columns[is_asked] @ torch.linalg.solve(system, one_hot[~is_asked])
        losses.append(nn.functional.cross_entropy(_MARGIN * scores, labels[is_asked], reduction="none"))
    return torch.cat(losses).mean()
