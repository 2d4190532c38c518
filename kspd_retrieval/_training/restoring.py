"""Moving a run's weights between versions 2 and 3 of pytorch-metric-learning, in either direction.

Version 3 calls every loss's proxies `weight`, and has one in each row. Version 2 has three names for them, and
under two of those they stand in columns. A checkpoint holds them as the version that wrote it did.
"""

from collections.abc import Mapping

from torch import Tensor, nn

from .objective import Objective

_IN_ROWS, _IN_COLUMNS = ("weight", "proxies"), ("W", "fc")
_LOSSES = ("metrics.", "of_orders.")


def stored_weights(objective: Objective) -> dict[str, Tensor]:
    """Version 3 also lists the position in a memory's queue, which is no tensor. `Metric` keeps that itself."""
    return {name: value for name, value in objective.state_dict().items() if isinstance(value, Tensor)}


def _stored_name(name: str, stored: Mapping[str, Tensor]) -> str | None:
    if name in stored:
        return name
    owner, _, leaf = name.rpartition(".")
    if not name.startswith(_LOSSES) or leaf not in _IN_ROWS + _IN_COLUMNS:
        return None
    return next((key for other in _IN_ROWS + _IN_COLUMNS if (key := f"{owner}.{other}") in stored), None)


def _is_transposed(name: str, stored_name: str) -> bool:
    return (name.rpartition(".")[2] in _IN_COLUMNS) != (stored_name.rpartition(".")[2] in _IN_COLUMNS)


def transposed_weights(objective: Objective, stored: Mapping[str, Tensor]) -> set[nn.Parameter]:
    """The weights that are stored the other way round, as is their state in the optimizer."""
    named = objective.named_parameters()
    return {parameter for name, parameter in named if _is_transposed(name, _stored_name(name, stored) or name)}


def load_weights(objective: Objective, stored: Mapping[str, Tensor]) -> None:
    """Raises torch's RuntimeError if a weight is missing, or has another shape."""
    weights, parameters = {}, dict(objective.named_parameters())
    for name, current in objective.state_dict().items():
        if (found := _stored_name(name, stored)) is not None:
            weights[name] = stored[found].T if _is_transposed(name, found) else stored[found]
        elif name.startswith(_LOSSES) and name not in parameters:  # Version 3 has buffers that version 2 lacks.
            weights[name] = current
    objective.load_state_dict(weights)
