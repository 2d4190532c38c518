"""Running a network with some of its layers swapped, while the network itself stays as it is."""

import copy
from collections.abc import Mapping

from torch import nn


def substituted(net: nn.Module, substitutes: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """A twin of `net` that has each substitute in its layer's place, and shares all other layers and weights."""
    # `deepcopy` takes whatever is in its memo as already copied. So it copies only the modules above a substitute.
    memo: dict[int, object] = {id(tensor): tensor for tensor in (*net.parameters(), *net.buffers())}
    for module in net.modules():
        if module in substitutes:
            memo[id(module)] = substitutes[module]
        elif not any(inner in substitutes for inner in module.modules()):
            memo[id(module)] = module
    return copy.deepcopy(net, memo)
