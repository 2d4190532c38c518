"""Implements gradient checkpointing for any backbone.

Checkpointing saves memory by recomputing activations in the backward pass. timm's own version
does not support VGG, and it updates a batch norm's statistics twice.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .names import Tensors
from .substitution import substituted

_CHECKPOINTED_PARTS = 4


def in_checkpointed_parts(function: Callable[[Tensor], Tensors], x: Tensor) -> Tensors:
    """Return `function(x)`, computed on a few parts of the batch that are checkpointed separately.

    This works for every architecture, even one without blocks. It is correct only if an image's
    output does not depend on the other images; see `mixes_images`.
    """
    chunks = x.chunk(_CHECKPOINTED_PARTS)
    parts = [checkpoint(function, chunk, use_reentrant=False) for chunk in chunks]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def is_batch_norm(module: nn.Module) -> bool:
    return hasattr(module, "running_var")


def mixes_images(net: nn.Module) -> bool:
    """Return whether a batch norm is training, so that a batch's images affect each other."""
    return any(module.training and is_batch_norm(module) for module in net.modules())


@contextmanager
def _keeping_statistics(block: nn.Module) -> Iterator[None]:
    """Restore the block's buffers on exit, so that a second pass does not change statistics."""
    kept = [(buffer, buffer.clone()) for buffer in block.buffers()]
    try:
        yield
    finally:
        with torch.no_grad():
            for buffer, value in kept:
                buffer.copy_(value)


class _Recomputed(nn.Module):
    """Runs a block under gradient checkpointing."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        def contexts() -> tuple[Any, Any]:  # For the forward pass, and for the recomputation.
            return nullcontext(), _keeping_statistics(self.block)

        return checkpoint(self.block, *args, use_reentrant=False, context_fn=contexts, **kwargs)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost items of sequences that contain layers, such as residual blocks."""
    sequences = (nn.Sequential, nn.ModuleList)
    for child in module.children():
        is_block = not isinstance(child, sequences) and any(child.children())
        if is_block and isinstance(module, sequences):
            yield child
        else:
            yield from _blocks(child)


def recomputing_blocks(net: nn.Module) -> nn.Module:
    """Return a copy of `net` that shares its weights, and checkpoints each of its blocks."""
    return substituted(net, {block: _Recomputed(block) for block in _blocks(net)})
