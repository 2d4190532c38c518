"""Which regions of two images carry their similarity."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._data import ImageSource, View
from .._embedding import Runner
from .._matching import Keypoints, match_keypoints
from .._models import PooledNet, Tensors, saliency
from .._pooling import unit


@dataclass(frozen=True)
class Explanation:
    """The query, then the match: the pixels that the model saw (2, H, W, 3), and their heat (2, h, w), from 0 to 1."""

    pixels: np.ndarray
    heat: np.ndarray
    keypoints: Keypoints | None


def _heat(model: PooledNet, pair: Tensors) -> Tensor:
    """(2, h, w), from the backbone's outputs for two images. Any scale."""
    if model.head.pool == "cls":  # The token has no positions. Its attention says where it looked.
        return saliency(pair)[:, 0]
    maps = [pair[name].requires_grad_() for name in ("earlier_map", "last_map") if name in pair]
    with torch.enable_grad():
        # The lengths are held fixed, or two equal images would have no gradient at all.
        features = model.neck.project(model.describe(pair))
        gradients = torch.autograd.grad((features * unit(features.detach()).flip(0)).sum(), maps)
    heats = [(m.detach() * gradient).sum(1, keepdim=True) for m, gradient in zip(maps, gradients, strict=True)]
    size = maps[-1].shape[2], maps[-1].shape[3]
    pooled = [torch.nn.functional.adaptive_avg_pool2d(h, size) * h[0].numel() for h in heats]
    return torch.cat(pooled, 1).sum(1).clamp_min(0)


def explain(
    runner: Runner, query: ImageSource, matches: Sequence[ImageSource], keypoints: bool
) -> list[Explanation | None]:
    """A position's heat is how much the similarity grows when its local descriptor does: gradient times input.

    A match that cannot be read gets None.
    """
    sources = [query, *matches]
    found = runner.collect([View(source) for source in sources], runner.encoder.maps, "Explaining")
    explanations: list[Explanation | None] = [None] * len(matches)
    for row, position in enumerate(found.positions[1:], 1):
        pair = {name: tensor[[0, row]].to(runner.processes.device) for name, tensor in found.tensors.items()}
        heat = _heat(runner.model, pair)
        explanations[position - 1] = Explanation(
            np.stack([runner.preprocessing.pixels(sources[i]) for i in (0, position)]),
            (heat / heat.amax((1, 2), keepdim=True).clamp_min(1e-20)).cpu().numpy(),
            match_keypoints(*pair["last_map"]) if keypoints else None,
        )
    return explanations
