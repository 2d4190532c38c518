"""Cuts a backbone in two, so that the output of its frozen front can be cached for each image."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .backbone import Backbone
from .names import Tensors
from .recomputing import in_checkpointed_parts
from .stages import front_layers, layers_up_to
from .substitution import substituted


class Cut(nn.Module):
    """A backbone as two modules that share its weights. `rest(front(x))` equals `backbone(x)`.

    Attributes:
        front: Runs the frozen first stages, and returns one activation.
        rest: Computes the backbone's outputs from that activation.
        stage: The index of the last stage in `front`.
    """

    def __init__(self, front: nn.Module, rest: nn.Module, stage: int) -> None:
        super().__init__()
        self.front = front
        self.rest = rest
        self.stage = stage


class _Skipped(nn.Module):
    """Replaces a layer, and returns its input unchanged."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x


def _sequential_cut(backbone: Backbone, stage: int) -> Cut:
    """Cut a backbone that only calls its layers one after another, as a ResNet does."""
    layers = layers_up_to(backbone, stage)
    rest = substituted(backbone, {layer: _Skipped() for layer in layers})
    return Cut(nn.Sequential(*layers), rest, stage)


def _without_checkpointing(backbone: Backbone, substitutes: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Return `substituted(backbone, substitutes)`, with gradient checkpointing turned off.

    Checkpointing would split the images into parts, but not an activation that is injected later.
    """
    copy: Any = substituted(backbone, substitutes)
    copy.checkpointing = False
    return copy


class _Reached(Exception):
    """Ends a forward pass early, and carries an activation out of it."""


class _StopAfter(nn.Module):
    """Runs a block, and then ends the forward pass with the block's output."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        raise _Reached(self.block(*args, **kwargs))


class _Front(nn.Module):
    """Runs the backbone as far as `block`, and returns that block's output."""

    def __init__(self, backbone: Backbone, block: nn.Module) -> None:
        super().__init__()
        self.backbone = _without_checkpointing(backbone, {block: _StopAfter(block)})

    def forward(self, x: Tensor) -> Tensor:
        try:
            self.backbone(x)
        except _Reached as reached:
            return reached.args[0]
        raise LookupError("The backbone never ran this block.")


class _Injected(nn.Module):
    """Replaces a layer, and returns a stored activation whatever its input is."""

    def __init__(self, activation: Tensor) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.activation


class _Rest(nn.Module):
    """Continues a forward pass from the stored output of the last of `blocks`.

    It runs the backbone on blank images, skips the blocks, and injects the activation after them.
    The backbone therefore computes its grid and its rotary embeddings as usual. The price is one
    wasted patch embedding.
    """

    def __init__(self, backbone: Backbone, blocks: list[nn.Module], images: Tensor) -> None:
        super().__init__()
        skips = {block: _Skipped() for block in blocks}
        self.backbone = _without_checkpointing(backbone, skips)
        self._checkpointing = backbone.checkpointing
        self._last_skipped = skips[blocks[-1]]
        self._image_shape = images.shape[1:]
        self._image_dtype = images.dtype

    def _run(self, activation: Tensor) -> Tensors:
        blank = activation.new_zeros(len(activation), *self._image_shape, dtype=self._image_dtype)
        backbone = substituted(self.backbone, {self._last_skipped: _Injected(activation)})
        return backbone(blank)

    def forward(self, activation: Tensor) -> Tensors:
        if self._checkpointing and torch.is_grad_enabled():
            return in_checkpointed_parts(self._run, activation)
        return self._run(activation)


def _transformer_cut(backbone: Backbone, stage: int, probe: Tensor) -> Cut:
    """Cut a backbone that also computes between its layers, as ViT adds its position embedding."""
    front_stages = list(backbone.net.feature_info)[: stage + 1]
    blocks = [backbone.net.get_submodule(info["module"]) for info in front_stages]
    return Cut(_Front(backbone, blocks[-1]), _Rest(backbone, blocks, probe), stage)


def _is_exact(cut: Cut, probe: Tensor, expected: Tensors) -> bool:
    """Return whether the two halves reproduce the whole backbone's outputs for `probe`."""
    try:
        found = cut.rest(cut.front(probe))
    except (RuntimeError, ValueError, AssertionError, LookupError, AttributeError, TypeError):
        return False
    return all(found[name].shape == x.shape and torch.allclose(found[name], x) for name, x in expected.items())


@torch.no_grad()
def cut_before(backbone: Backbone, trained_stages: int | None, probe: Tensor) -> Cut | None:
    """Cut a backbone between its frozen stages and its trained ones.

    The cut comes no later than the first pooled layer, because `rest` must still compute that
    layer's feature map.

    Args:
        trained_stages: How many of the last stages are trained. None stands for all of them.
        probe: Images (B, 3, H, W), on which the cut is checked against the whole backbone.

    Returns:
        The cut, or None if no stage is frozen, none is trained, or no cut passes the check.
    """
    if not trained_stages or not front_layers(backbone, trained_stages):
        return None
    stage = min(backbone.last_stage - trained_stages, backbone.indices[0])
    expected = backbone(probe)

    cut = _sequential_cut(backbone, stage)
    if _is_exact(cut, probe, expected):
        return cut
    cut = _transformer_cut(backbone, stage, probe)
    if _is_exact(cut, probe, expected):
        return cut
    return None
