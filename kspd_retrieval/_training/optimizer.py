"""Creating the optimizer and its schedule, and saving and restoring the optimizer's state."""

from dataclasses import dataclass, field
from typing import Any

import torch
from timm.optim import create_optimizer_v2, list_optimizers
from timm.scheduler import CosineLRScheduler
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from .._errors import require_choice
from .objective import Objective
from .rates import learning_rates
from .recipe import Train

_WARMUP_FRACTION = 0.1
_FUSED = ("adam", "adamw", "sgd")
# These optimizers need second derivatives or another package, or they have a state that a
# checkpoint cannot restore.
_UNSUITED = ["adahessian", "bnb*", "fused*", "kron*", "*adafactorbv*"]


@dataclass(frozen=True)
class OptimizerState:
    """What a checkpoint needs, besides the weights, to resume in the middle of a phase.

    Attributes:
        weights: The optimizer's "state". It maps each weight's number to its values by name.
        groups: The step counts that some optimizers keep in "param_groups", by group number.
        scaler: The state of the fp16 gradient scaler.
    """

    weights: dict[int, dict[str, Any]] = field(default_factory=dict)
    groups: dict[int, dict[str, Any]] = field(default_factory=dict)
    scaler: dict[str, Any] = field(default_factory=dict)


def require_optimizer(name: str) -> None:
    require_choice("optimizer", name, list(map(str, list_optimizers(exclude_filters=_UNSUITED))))


def create_optimizer(
    objective: Objective, settings: Train, steps: int, scaler: GradScaler
) -> tuple[Optimizer, CosineLRScheduler]:
    """Create the optimizer for the weights that require a gradient, and a schedule for `steps`.

    The schedule depends only on the step's number, so it has no state to save. A checkpoint numbers
    the weights in the order of the groups that are made here, so that order must not change.
    """
    rates = learning_rates(objective, settings)
    undecayed = {f"model.{name}" for name in objective.model.no_weight_decay()}
    grouped: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, parameter in objective.named_parameters():
        if parameter.requires_grad:
            decayed = parameter.ndim > 1 and name not in undecayed
            grouped.setdefault((rates[parameter], decayed), []).append(parameter)
    groups = [
        {"params": parameters, "lr": lr, "weight_decay": settings.weight_decay * decayed}
        for (lr, decayed), parameters in grouped.items()
    ]

    # Fused SGD leaves its momentum uninitialised if the scaler skips the first step.
    is_scaled_sgd = settings.optimizer == "sgd" and scaler.is_enabled()
    options: dict[str, Any] = {}
    if settings.optimizer in _FUSED and not is_scaled_sgd:
        options["fused"] = True
    optimizer = create_optimizer_v2(groups, settings.optimizer, float(settings.lr), **options)

    warmup = int(_WARMUP_FRACTION * steps)
    # Steps count from 1 and the schedule ends at `steps + 1`, so that no step has a rate of 0.
    return optimizer, CosineLRScheduler(optimizer, steps + 1, warmup_t=warmup, t_in_epochs=False)


def state_of(optimizer: Optimizer, scaler: GradScaler) -> OptimizerState:
    group_steps = {}
    for number, group in enumerate(optimizer.param_groups):
        if "step" in group:
            group_steps[number] = {"step": group["step"]}
    return OptimizerState(optimizer.state_dict()["state"], group_steps, scaler.state_dict())


def restore(
    optimizer: Optimizer,
    scaler: GradScaler,
    saved: OptimizerState,
    transposed: set[nn.Parameter],
) -> None:
    """Load a saved state into the optimizer and the scaler.

    Args:
        transposed: The weights whose state was saved transposed. See `restoring.py`.
    """
    optimizer.load_state_dict(optimizer.state_dict() | {"state": saved.weights})
    for number, values in saved.groups.items():
        optimizer.param_groups[number].update(values)
    if saved.scaler:
        scaler.load_state_dict(saved.scaler)
    for parameter, values in list(optimizer.state.items()):
        arrays = {name: value for name, value in values.items() if _is_array(value)}
        if parameter in transposed:
            if any(value.shape != parameter.shape[::-1] for value in arrays.values()):
                # A factored state, such as Adafactor's, cannot be transposed. It starts afresh.
                del optimizer.state[parameter]
                continue
            arrays = {name: value.T for name, value in arrays.items()}
        for name, value in arrays.items():
            # A checkpoint stores tensors contiguously, but a fused step needs each one to have the
            # memory layout of its weight.
            if value.shape == parameter.shape:
                values[name] = torch.empty_like(parameter).copy_(value)


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() > 1
