"""Each weight's learning rate, and the rates that suit a backbone when the recipe says "auto"."""

import statistics

from timm.models import group_parameters
from torch import nn

from .._models import PooledNet, is_transformer
from .objective import Objective
from .recipe import Recipe, Train

# Adam moves every weight by about the rate in a step, whatever its size, and backbones' weights differ fifteenfold.
_RATE_FOR_UNIT_WEIGHTS = 4e-3
_TRANSFORMER_DECAY = 0.8


def _typical_weight(net: nn.Module) -> float:
    """The median over the layers of their weights' root mean square."""
    return statistics.median(p.detach().square().mean().sqrt().item() for p in net.parameters() if p.ndim > 1)


def with_rates(recipe: Recipe, model: PooledNet) -> Recipe:
    """The recipe with a number for each "auto" rate. `model` has not been trained yet, so a resumed run agrees."""
    net, rates = model.backbone.net, {}
    if recipe.train.lr == "auto":
        rates["lr"] = float(f"{_RATE_FOR_UNIT_WEIGHTS * _typical_weight(net):.0e}")
    if recipe.train.layer_decay == "auto":
        rates["layer_decay"] = _TRANSFORMER_DECAY if is_transformer(net) else 1.0
    return recipe.model_copy(update={"train": recipe.train.model_copy(update=rates)})


def _depths(model: PooledNet) -> dict[str, int]:
    """For each weight of the backbone, by its name in the model, how many layers lie above its own."""
    net = model.backbone.net
    layers = group_parameters(net, net.group_matcher(coarse=False), reverse=True)
    return {f"backbone.net.{name}": max(layers.values()) - layer for name, layer in layers.items()}


def learning_rates(objective: Objective, settings: Train) -> dict[nn.Parameter, float]:
    """`settings` are those that `with_rates` gave."""
    lr, decay = float(settings.lr), float(settings.layer_decay)
    depths = _depths(objective.model) if decay < 1 else {}
    rates = {}
    for name, parameter in objective.named_parameters():
        if name.startswith("model.neck."):
            rates[parameter] = settings.neck_lr
        elif name.startswith(("model.backbone.", "model.horde.")) or ("_pool." in name and parameter.ndim > 1):
            rates[parameter] = lr * decay ** depths.get(name.removeprefix("model."), 0)
        else:  # The classifier, the losses' proxies, and scalars such as θ and α.
            rates[parameter] = settings.head_lr
    return rates
