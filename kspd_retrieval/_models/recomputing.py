"""Gradient checkpointing for any backbone. timm's own lacks VGG, and updates a batch norm's statistics twice."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .substitution import substituted


def is_batch_norm(module: nn.Module) -> bool:
    return hasattr(module, "running_var")


def mixes_images(net: nn.Module) -> bool:
    """Whether an image's output now depends on the other images of its batch."""
    return any(module.training and is_batch_norm(module) for module in net.modules())


@contextmanager
def _keeping_statistics(block: nn.Module) -> Iterator[None]:
    kept = [(buffer, buffer.clone()) for buffer in block.buffers()]
    try:
        yield
    finally:
        with torch.no_grad():
            for buffer, value in kept:
                buffer.copy_(value)


class _Recomputed(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        def contexts() -> tuple[Any, Any]:
            return nullcontext(), _keeping_statistics(self.block)

        return checkpoint(self.block, *args, use_reentrant=False, context_fn=contexts, **kwargs)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that stand in a sequence and have layers of their own, such as residual blocks."""
    sequences = (nn.Sequential, nn.ModuleList)
    for child in module.children():
        if isinstance(module, sequences) and not isinstance(child, sequences) and any(child.children()):
            yield child
        else:
            yield from _blocks(child)


def recomputing_blocks(net: nn.Module) -> nn.Module:
    """A twin of `net` that keeps only each block's input, and runs the block again in the backward pass."""
    return substituted(net, {block: _Recomputed(block) for block in _blocks(net)})
