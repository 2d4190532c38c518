"""Divides a backbone's layers into the frozen ones and the trained ones."""

from typing import Any

from torch import nn

from .._errors import KSPDError
from .backbone import Backbone


def layers_up_to(backbone: Backbone, stage: int) -> list[nn.Module]:
    """Return the modules from the start of the backbone through the end of `stage`, in order."""
    parent: Any = backbone.net
    stage_path = list(parent.feature_info)[stage]["module"]
    layers = []
    # Follow a path such as "stages.2". At each level, the children before it have already run.
    for name in stage_path.split("."):
        children = dict(parent.named_children())
        if name not in children:
            raise KSPDError(
                f"The stages of {backbone.architecture} are not known, so it cannot be partly "
                "frozen. Train all of its stages, or 0."
            )
        position = list(children).index(name)
        layers += list(children.values())[:position]
        parent = children[name]
    return [*layers, parent]


def front_layers(backbone: Backbone, trained_stages: int | None) -> list[nn.Module]:
    """Return the layers that stay frozen when the last `trained_stages` stages are trained.

    None stands for training all stages.
    """
    if trained_stages == 0:
        return [backbone]
    if trained_stages is None or not backbone.indices or backbone.last_stage < trained_stages:
        return []
    return layers_up_to(backbone, backbone.last_stage - trained_stages)


def trained_weights(backbone: Backbone, trained_stages: int | None) -> list[nn.Parameter]:
    """Return the weights of the last `trained_stages` stages. None stands for all stages."""
    front = front_layers(backbone, trained_stages)
    frozen: set[nn.Parameter] = set()
    for layer in front:
        frozen.update(layer.parameters())
    if front:  # A transformer's class token and position embedding belong to no layer.
        frozen.update(backbone.net.parameters(recurse=False))
    return [parameter for parameter in backbone.parameters() if parameter not in frozen]
