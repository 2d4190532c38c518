"""Swaps some layers of a network in a cheap copy, and leaves the network itself unchanged."""

import copy
from collections.abc import Mapping

from torch import nn


def substituted(net: nn.Module, substitutes: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Return a copy of `net` in which each key of `substitutes` is replaced by its value.

    The copy shares all other layers and all weights with `net`.
    """
    # `deepcopy` treats whatever is in its memo as already copied. With this memo, it copies only
    # the modules that contain a substituted layer.
    tensors = (*net.parameters(), *net.buffers())
    memo: dict[int, object] = {id(tensor): tensor for tensor in tensors}
    for module in net.modules():
        if module in substitutes:
            memo[id(module)] = substitutes[module]
        elif not any(inner in substitutes for inner in module.modules()):
            memo[id(module)] = module
    return copy.deepcopy(net, memo)
