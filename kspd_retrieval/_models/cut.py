"""Cutting a backbone in two, so that its frozen front runs once for each image."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .backbone import Backbone, in_checkpointed_parts
from .names import Tensors
from .stages import front_layers, layers_up_to
from .substitution import substituted


class _Skipped(nn.Module):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x


class Cut(nn.Module):
    """A backbone as two modules that share its weights, so that `rest(front(x))` is `backbone(x)`.

    Attributes:
        stage: The last one in `front`.
    """

    def __init__(self, front: nn.Module, rest: nn.Module, stage: int) -> None:
        super().__init__()
        self.front, self.rest, self.stage = front, rest, stage


def _sequential_cut(backbone: Backbone, stage: int, probe: Tensor) -> Cut:
    """For a backbone that only calls its layers in turn."""
    layers = layers_up_to(backbone, stage)
    return Cut(nn.Sequential(*layers), substituted(backbone, {layer: _Skipped() for layer in layers}), stage)


def _twin(backbone: Backbone, substitutes: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """It takes a batch whole, since an activation cannot follow the images into checkpointing's parts."""
    twin: Any = substituted(backbone, substitutes)
    twin.checkpointing = False
    return twin


class _Reached(Exception):
    """Carries an activation out of a forward pass, which ends there."""


class _Stop(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        raise _Reached(self.block(*args, **kwargs))


class _Front(nn.Module):
    """Runs the backbone as far as `block`."""

    def __init__(self, backbone: Backbone, block: nn.Module) -> None:
        super().__init__()
        self.backbone = _twin(backbone, {block: _Stop(block)})

    def forward(self, x: Tensor) -> Tensor:
        try:
            self.backbone(x)
        except _Reached as reached:
            return reached.args[0]
        raise LookupError("The backbone never ran this block.")


class _Given(nn.Module):
    def __init__(self, activation: Tensor) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.activation


class _Rest(nn.Module):
    """Runs the backbone on blank images, skips the `blocks`, and goes on from the last one's stored activation.

    So the backbone works out its grid and its rotary embeddings as always, at the price of one patch embedding.
    """

    def __init__(self, backbone: Backbone, blocks: list[nn.Module], images: Tensor) -> None:
        super().__init__()
        skips = {block: _Skipped() for block in blocks}
        self.backbone, self._checkpointing = _twin(backbone, skips), backbone.checkpointing
        self._last, self._shape, self._dtype = skips[blocks[-1]], images.shape[1:], images.dtype

    def _run(self, activation: Tensor) -> Tensors:
        blank = activation.new_zeros(len(activation), *self._shape, dtype=self._dtype)
        return substituted(self.backbone, {self._last: _Given(activation)})(blank)

    def forward(self, activation: Tensor) -> Tensors:
        if self._checkpointing and torch.is_grad_enabled():
            return in_checkpointed_parts(self._run, activation)
        return self._run(activation)


def _transformer_cut(backbone: Backbone, stage: int, probe: Tensor) -> Cut:
    """For a backbone that works between its layers, as ViT adds its position embedding."""
    blocks = [backbone.net.get_submodule(info["module"]) for info in list(backbone.net.feature_info)[: stage + 1]]
    return Cut(_Front(backbone, blocks[-1]), _Rest(backbone, blocks, probe), stage)


def _is_exact(cut: Cut, probe: Tensor, whole: Tensors) -> bool:
    try:
        halves = cut.rest(cut.front(probe))
    except (RuntimeError, ValueError, AssertionError, LookupError, AttributeError, TypeError):
        return False
    return all(halves[name].shape == x.shape and torch.allclose(halves[name], x) for name, x in whole.items())


@torch.no_grad()
def cut_before(backbone: Backbone, trained_stages: int | None, probe: Tensor) -> Cut | None:
    """A cut before the trained stages, if there is one whose halves give what the whole gives for the images `probe`.

    It comes no later than the first pooled layer, whose map must follow from the activation at the cut.
    """
    if not trained_stages or not front_layers(backbone, trained_stages):
        return None
    stage, whole = min(backbone.last_stage - trained_stages, backbone.indices[0]), backbone(probe)
    cuts = (make(backbone, stage, probe) for make in (_sequential_cut, _transformer_cut))
    return next((cut for cut in cuts if _is_exact(cut, probe, whole)), None)
