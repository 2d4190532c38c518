"""Each weight's learning rate, and the rates that suit a backbone when the recipe says "auto"."""

import statistics

from timm.models import group_parameters
from torch import nn

from .._models import PooledNet, is_transformer
from .objective import Objective
from .recipe import Recipe, Train

# In one step, Adam moves every weight by about the learning rate, whatever the weight's size.
# One backbone's weights can be fifteen times as large as another's, so the rate scales with them.
_RATE_FOR_UNIT_WEIGHTS = 4e-3
_TRANSFORMER_DECAY = 0.8


def _typical_weight(net: nn.Module) -> float:
    """The median, over the layers, of the root mean square of each layer's weights."""
    matrices = [weight.detach() for weight in net.parameters() if weight.ndim > 1]
    return statistics.median(matrix.square().mean().sqrt().item() for matrix in matrices)


def with_rates(recipe: Recipe, model: PooledNet) -> Recipe:
    """Returns the recipe with a number in place of each "auto" rate.

    `model` must be untrained, so that a resumed run arrives at the same numbers.
    """
    net = model.backbone.net
    rates = {}
    if recipe.train.lr == "auto":
        rate = _RATE_FOR_UNIT_WEIGHTS * _typical_weight(net)
        rates["lr"] = float(f"{rate:.0e}")  # Rounded to one significant digit.
    if recipe.train.layer_decay == "auto":
        rates["layer_decay"] = _TRANSFORMER_DECAY if is_transformer(net) else 1.0
    return recipe.model_copy(update={"train": recipe.train.model_copy(update=rates)})


def _depths(model: PooledNet) -> dict[str, int]:
    """For each weight of the backbone, by its name in the model, how many layers follow its own."""
    net = model.backbone.net
    layers = group_parameters(net, net.group_matcher(coarse=False), reverse=True)
    last_layer = max(layers.values(), default=0)
    return {f"backbone.net.{name}": last_layer - layer for name, layer in layers.items()}


def learning_rates(objective: Objective, settings: Train) -> dict[nn.Parameter, float]:
    """The learning rate of every weight. `settings` must come from `with_rates`."""
    lr = float(settings.lr)
    decay = float(settings.layer_decay)
    depths = _depths(objective.model) if decay < 1 else {}
    rates = {}
    for name, parameter in objective.named_parameters():
        is_pool_matrix = "_pool." in name and parameter.ndim > 1
        if name.startswith("model.neck."):
            rates[parameter] = settings.neck_lr
        elif name.startswith(("model.backbone.", "model.horde.")) or is_pool_matrix:
            depth = depths.get(name.removeprefix("model."), 0)
            rates[parameter] = lr * decay**depth
        else:  # The classifier, the losses' proxies, and scalars such as θ and α.
            rates[parameter] = settings.head_lr
    return rates
