"""Loading a run's weights under either version 2 or version 3 of pytorch-metric-learning.

Some losses learn a vector for each class, called a proxy. Version 3 always names that matrix
`weight`, with one proxy in each row. Version 2 names it `proxies`, with one in each row, or `W` or
`fc`, with one in each column. A checkpoint uses the names and layout of the version that wrote it.
"""

from collections.abc import Mapping

from torch import Tensor, nn

from .objective import Objective

_NAMES_IN_COLUMNS = ("W", "fc")
_PROXY_NAMES = ("weight", "proxies", *_NAMES_IN_COLUMNS)
_LOSS_PREFIXES = ("metrics.", "of_orders.")


def stored_weights(objective: Objective) -> dict[str, Tensor]:
    """The tensors that a checkpoint stores.

    Version 3 also puts the position in a memory's queue into the state dict, and that is not a
    tensor. It can be left out, because `Metric` stores the position itself.
    """
    state = objective.state_dict()
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def _stored_name(name: str, stored: Mapping[str, Tensor]) -> str | None:
    """The name under which the checkpoint has the weight `name`, or None if it lacks it."""
    if name in stored:
        return name
    owner, _, leaf = name.rpartition(".")
    if name.startswith(_LOSS_PREFIXES) and leaf in _PROXY_NAMES:
        for alias in _PROXY_NAMES:
            if f"{owner}.{alias}" in stored:
                return f"{owner}.{alias}"
    return None


def _is_in_columns(name: str) -> bool:
    return name.rpartition(".")[2] in _NAMES_IN_COLUMNS


def _is_transposed(name: str, stored_name: str) -> bool:
    return _is_in_columns(name) != _is_in_columns(stored_name)


def transposed_weights(objective: Objective, stored: Mapping[str, Tensor]) -> set[nn.Parameter]:
    """The weights that the checkpoint has transposed. Their optimizer state is transposed too."""
    transposed = set()
    for name, parameter in objective.named_parameters():
        stored_name = _stored_name(name, stored)
        if stored_name is not None and _is_transposed(name, stored_name):
            transposed.add(parameter)
    return transposed


def load_weights(objective: Objective, stored: Mapping[str, Tensor]) -> None:
    """Load a checkpoint's weights. Raises RuntimeError if one is missing or has another shape."""
    parameters = dict(objective.named_parameters())
    weights = {}
    for name, current in objective.state_dict().items():
        stored_name = _stored_name(name, stored)
        if stored_name is None:
            # Version 3's losses have buffers that version 2 lacks. They keep their current values.
            if name.startswith(_LOSS_PREFIXES) and name not in parameters:
                weights[name] = current
        elif _is_transposed(name, stored_name):
            weights[name] = stored[stored_name].T
        else:
            weights[name] = stored[stored_name]
    objective.load_state_dict(weights)
