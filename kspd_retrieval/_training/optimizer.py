"""Which weights each stage trains, and how fast."""

from typing import Any

import torch
from timm.optim import create_optimizer_v2, list_optimizers
from timm.scheduler import CosineLRScheduler

from .._errors import require_choice
from .._models import Cut
from .objective import Objective
from .recipe import Train

_WARMUP = 0.1
_FUSED = ("adam", "adamw", "sgd")
# These need second derivatives or another package, or have a state that a checkpoint would not bring back.
_UNSUITED = ["adahessian", "bnb*", "fused*", "kron*", "*adafactorbv*"]

_Numbered = dict[int, dict[str, Any]]


def require_optimizer(name: str) -> None:
    require_choice("optimizer", name, list(map(str, list_optimizers(exclude_filters=_UNSUITED))))


def begin_stage(objective: Objective, cut: Cut, settings: Train, stage: int, steps: int) -> tuple[Any, Any]:
    """Stage one trains what follows the pools; stage two all but the backbone's frozen front.

    Returns the optimizer and its cosine schedule, which is a function of the step alone.
    """
    model = objective.model
    objective.requires_grad_()
    cut.freeze()
    if stage == 1:
        for module in (model.backbone, *model.pools, model.horde, objective.of_orders):
            if module is not None:
                module.requires_grad_(False)

    undecayed = {f"model.{name}" for name in model.no_weight_decay()}
    groups: dict[tuple[float, bool], list[torch.Tensor]] = {}
    for name, parameter in objective.named_parameters():
        if name.startswith("model.neck."):
            lr = settings.neck_lr
        elif name.startswith(("model.backbone.", "model.horde.")) or ("_pool." in name and parameter.ndim > 1):
            lr = settings.lr
        else:  # The classifier, the losses' proxies, and scalars such as θ and α.
            lr = settings.head_lr
        if parameter.requires_grad_(parameter.requires_grad and lr > 0).requires_grad:
            groups.setdefault((lr, parameter.ndim > 1 and name not in undecayed), []).append(parameter)
    if not groups:
        return None, None
    options: dict[str, Any] = {"fused": True} if settings.optimizer in _FUSED else {}
    optimizer = create_optimizer_v2(
        [
            {"params": parameters, "lr": lr, "weight_decay": settings.weight_decay * decayed}
            for (lr, decayed), parameters in groups.items()
        ],
        settings.optimizer,
        settings.lr,
        **options,
    )
    warmup = int(_WARMUP * steps)
    # Counted from 1, so that neither the first step nor the last has a rate of 0.
    return optimizer, CosineLRScheduler(optimizer, steps + 1, warmup_t=warmup, t_in_epochs=False)


def state_of(optimizer: torch.optim.Optimizer | None) -> tuple[_Numbered, _Numbered]:
    """What a checkpoint keeps, and `restore` takes."""
    if optimizer is None:
        return {}, {}
    steps = {i: {"step": group["step"]} for i, group in enumerate(optimizer.param_groups) if "step" in group}
    return optimizer.state_dict()["state"], steps


def restore(optimizer: torch.optim.Optimizer, state: _Numbered, groups: _Numbered) -> None:
    """A checkpoint stores tensors contiguously, and a fused step needs each laid out as its channels-last weight."""
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    for number, values in groups.items():
        optimizer.param_groups[number].update(values)
    for parameter, values in optimizer.state.items():
        for name, value in values.items():
            if isinstance(value, torch.Tensor) and value.ndim > 1 and value.shape == parameter.shape:
                values[name] = torch.empty_like(parameter).copy_(value)
