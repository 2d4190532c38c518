"""The optimizer: its groups of weights, the schedule, and the state that a checkpoint keeps."""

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

_WARMUP = 0.1
_FUSED = ("adam", "adamw", "sgd")
# These need second derivatives or another package, or have a state that a checkpoint would not bring back.
_UNSUITED = ["adahessian", "bnb*", "fused*", "kron*", "*adafactorbv*"]


@dataclass(frozen=True)
class OptimizerState:
    """What resuming within a stage needs.

    Attributes:
        weights: The "state" of torch's optimizers: each weight's number to its values by name.
        groups: Likewise, the step counts that some optimizers keep in their "param_groups".
        scaler: That of the fp16 gradient scaler.
    """

    weights: dict[int, dict[str, Any]] = field(default_factory=dict)
    groups: dict[int, dict[str, Any]] = field(default_factory=dict)
    scaler: dict[str, Any] = field(default_factory=dict)


def require_optimizer(name: str) -> None:
    require_choice("optimizer", name, list(map(str, list_optimizers(exclude_filters=_UNSUITED))))


def create_optimizer(
    objective: Objective, settings: Train, steps: int, scaler: GradScaler
) -> tuple[Optimizer, CosineLRScheduler]:
    """For the weights that require a gradient. The schedule is a function of the step alone.

    A checkpoint numbers the weights as these groups list them, so their order must stay.
    """
    rates = learning_rates(objective, settings)
    undecayed = {f"model.{name}" for name in objective.model.no_weight_decay()}
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, parameter in objective.named_parameters():
        if parameter.requires_grad:
            decayed = parameter.ndim > 1 and name not in undecayed
            groups.setdefault((rates[parameter], decayed), []).append(parameter)
    # Fused SGD leaves its momentum uninitialised if the scaler skips the first step.
    fused = settings.optimizer in _FUSED and not (settings.optimizer == "sgd" and scaler.is_enabled())
    options: dict[str, Any] = {"fused": True} if fused else {}
    optimizer = create_optimizer_v2(
        [
            {"params": parameters, "lr": lr, "weight_decay": settings.weight_decay * decayed}
            for (lr, decayed), parameters in groups.items()
        ],
        settings.optimizer,
        float(settings.lr),
        **options,
    )
    warmup = int(_WARMUP * steps)
    # Counted from 1, so that neither the first step nor the last has a rate of 0.
    return optimizer, CosineLRScheduler(optimizer, steps + 1, warmup_t=warmup, t_in_epochs=False)


def state_of(optimizer: Optimizer, scaler: GradScaler) -> OptimizerState:
    steps = {i: {"step": group["step"]} for i, group in enumerate(optimizer.param_groups) if "step" in group}
    return OptimizerState(optimizer.state_dict()["state"], steps, scaler.state_dict())


def restore(optimizer: Optimizer, scaler: GradScaler, saved: OptimizerState, transposed: set[nn.Parameter]) -> None:
    """`transposed` are the weights whose state was saved the other way round."""
    optimizer.load_state_dict(optimizer.state_dict() | {"state": saved.weights})
    for number, values in saved.groups.items():
        optimizer.param_groups[number].update(values)
    if saved.scaler:
        scaler.load_state_dict(saved.scaler)
    for parameter, values in list(optimizer.state.items()):
        arrays = {name: value for name, value in values.items() if isinstance(value, Tensor) and value.numel() > 1}
        if parameter in transposed:
            if any(value.shape != parameter.shape[::-1] for value in arrays.values()):
                del optimizer.state[parameter]  # A factored state has no transpose, and starts again.
                continue
            arrays = {name: value.T for name, value in arrays.items()}
        for name, value in arrays.items():
            # A checkpoint stores tensors contiguously, and a fused step needs each laid out as its weight.
            if value.shape == parameter.shape:
                values[name] = torch.empty_like(parameter).copy_(value)
