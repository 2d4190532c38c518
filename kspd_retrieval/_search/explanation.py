"""Computes heat maps of the regions that make two images similar."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._data import ImageSource, View
from .._embedding import Runner
from .._models import PooledNet, Tensors, saliency
from .._pooling import unit


@dataclass(frozen=True)
class Explanation:
    """Why a query and a match are similar. In each array, the query comes first.

    Attributes:
        pixels: The crops that the model saw, of shape (2, H, W, 3).
        heat: How much each position adds to the similarity, from 0 to 1, of shape (2, h, w).
    """

    pixels: np.ndarray
    heat: np.ndarray


def _heat(model: PooledNet, pair: Tensors) -> Tensor:
    """Return unscaled heat maps, of shape (2, h, w), from the backbone's outputs for two images."""
    if model.head.pool == "cls":
        # The class token has no positions, but its attention shows where it looked.
        return saliency(pair)[:, 0]
    maps = [pair[name].requires_grad_() for name in ("earlier_map", "last_map") if name in pair]
    with torch.enable_grad():
        features = model.neck.project(model.describe(pair))
        # Each image's features are projected on the other's direction, which is held fixed.
        # The cosine itself would not do: for two equal images its gradient is zero.
        other_direction = unit(features.detach()).flip(0)
        gradients = torch.autograd.grad((features * other_direction).sum(), maps)
    grid = maps[-1].shape[2], maps[-1].shape[3]
    heats = []
    for feature_map, gradient in zip(maps, gradients, strict=True):
        heat = (feature_map.detach() * gradient).sum(1, keepdim=True)
        # Averaging onto the last map's grid shrinks a finer map's total. The factor undoes that.
        heats.append(torch.nn.functional.adaptive_avg_pool2d(heat, grid) * heat[0].numel())
    return torch.cat(heats, 1).sum(1).clamp_min(0)


def explain(runner: Runner, query: ImageSource, matches: Sequence[ImageSource]) -> list[Explanation | None]:
    """Return an explanation for each match, or None for a match that cannot be read.

    A position's heat is how much the similarity grows when its local descriptor is scaled up.
    That is the gradient times the input.
    """
    sources = [query, *matches]
    views = [View(source) for source in sources]
    outputs = runner.collect(views, runner.encoder.maps, "Explaining")
    device = runner.processes.device
    explanations: list[Explanation | None] = [None] * len(matches)
    # `outputs` has a row for each image that could be read, and row 0 is the query's.
    for row, position in enumerate(outputs.positions[1:], 1):
        pair = {name: tensor[[0, row]].to(device) for name, tensor in outputs.tensors.items()}
        heat = _heat(runner.model, pair)
        peaks = heat.amax((1, 2), keepdim=True).clamp_min(1e-20)
        crops = [runner.preprocessing.pixels(source) for source in (query, sources[position])]
        explanations[position - 1] = Explanation(
            pixels=np.stack(crops),
            heat=(heat / peaks).cpu().numpy(),
        )
    return explanations
