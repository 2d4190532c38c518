"""Cutting a backbone in two, so that its frozen front runs once for each image."""

from typing import Any

import torch
from torch import Tensor, nn

from .backbone import Backbone
from .substitution import substituted


class _Skipped(nn.Module):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x


def front_layers(backbone: Backbone, trained_stages: int | None) -> list[nn.Module]:
    """The layers before the last `trained_stages` stages, in order. None stands for all stages."""
    if trained_stages == 0:
        return [backbone]
    if trained_stages is None or not backbone.indices or backbone.indices[-1] < trained_stages:
        return []
    parent: Any = backbone.net
    last_frozen = list(parent.feature_info)[backbone.indices[-1] - trained_stages]["module"]
    layers = []
    for name in last_frozen.split("."):  # Each module on the way down has its elder siblings before it.
        children = dict(parent.named_children())
        layers += list(children.values())[: list(children).index(name)]
        parent = children[name]
    return [*layers, parent]


def trained_weights(backbone: Backbone, trained_stages: int | None) -> list[nn.Parameter]:
    """The weights of the last `trained_stages` stages."""
    front = front_layers(backbone, trained_stages)
    frozen = {parameter for layer in front for parameter in layer.parameters()}
    if front:  # A transformer's class token and position embedding belong to no layer.
        frozen.update(backbone.net.parameters(recurse=False))
    return [parameter for parameter in backbone.parameters() if parameter not in frozen]


class Cut(nn.Module):
    """A backbone as two modules that share its weights, so that `rest(front(x))` is `backbone(x)`."""

    def __init__(self, backbone: Backbone, layers: list[nn.Module]) -> None:
        super().__init__()
        self.front = nn.Sequential(*layers)
        self.rest = substituted(backbone, {layer: _Skipped() for layer in layers})


@torch.no_grad()
def cut_before(backbone: Backbone, trained_stages: int | None, probe: Tensor) -> Cut | None:
    """The cut before the trained stages, if its halves give what the whole gives for the images `probe`.

    They do not where work happens between the layers, as in ViT.
    """
    layers = front_layers(backbone, trained_stages)
    if not layers or trained_stages == 0:
        return None
    cut, whole = Cut(backbone, layers), backbone(probe)
    try:
        halves = cut.rest(cut.front(probe))
    except (RuntimeError, ValueError, AssertionError, LookupError, AttributeError, TypeError):
        return None
    same = all(a.shape == b.shape and torch.allclose(a, b) for a, b in zip(whole, halves, strict=True))
    return cut if same else None
