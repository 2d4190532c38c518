"""Which layers of a backbone are frozen, and which train."""

from typing import Any

from torch import nn

from .._errors import KSPDError
from .backbone import Backbone


def layers_up_to(backbone: Backbone, stage: int) -> list[nn.Module]:
    parent: Any = backbone.net
    layers = []
    # Each module on the way down has its elder siblings before it.
    for name in list(parent.feature_info)[stage]["module"].split("."):
        children = dict(parent.named_children())
        if name not in children:
            raise KSPDError(f"The stages of {backbone.architecture} are not known. Train all of them, or 0.")
        layers += list(children.values())[: list(children).index(name)]
        parent = children[name]
    return [*layers, parent]


def front_layers(backbone: Backbone, trained_stages: int | None) -> list[nn.Module]:
    """The layers before the last `trained_stages` stages, in order. None stands for all stages."""
    if trained_stages == 0:
        return [backbone]
    if trained_stages is None or not backbone.indices or backbone.last_stage < trained_stages:
        return []
    return layers_up_to(backbone, backbone.last_stage - trained_stages)


def trained_weights(backbone: Backbone, trained_stages: int | None) -> list[nn.Parameter]:
    """The weights of the last `trained_stages` stages."""
    front = front_layers(backbone, trained_stages)
    frozen = {parameter for layer in front for parameter in layer.parameters()}
    if front:  # A transformer's class token and position embedding belong to no layer.
        frozen.update(backbone.net.parameters(recurse=False))
    return [parameter for parameter in backbone.parameters() if parameter not in frozen]
