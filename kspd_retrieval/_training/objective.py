"""The head and the losses as one module, which sees the whole batch on every process."""

from typing import Any

from torch import Tensor, nn

from .._models import Name, PooledNet, Tensors
from .._pooling import unit
from .losses import Metric
from .recipe import Recipe


class Objective(nn.Module):
    """From the encoder's outputs for a batch to the weighted terms of the loss, by name, and their sum "loss".

    It holds every weight of a run. Checkpoints depend on their names and their order.
    """

    def __init__(self, model: PooledNet, recipe: Recipe, classes: int) -> None:
        super().__init__()
        self.model, self.settings = model, recipe.loss
        self.metrics, self.of_orders = nn.ModuleDict(), nn.ModuleList()
        channels = model.backbone.channels[-1]
        for name, settings in recipe.metric_losses.items():
            self.metrics[name] = Metric(name, settings, classes, model.neck.out_features, channels)
        if horde := model.horde:
            for _ in horde.projections:
                own = {n: Metric(n, s, classes, horde.embed_dim, channels) for n, s in recipe.metric_losses.items()}
                self.of_orders.append(nn.ModuleDict({name: loss for name, loss in own.items() if not loss.on_maps}))
        self.to(next(model.parameters()).device)

    def inputs(self) -> list[Name]:
        """What `forward` takes. A term on the maps alone is left out while nothing that it acts on is trained."""
        names: list[Name] = ["descriptor"]
        below = [self.model.backbone, *([self.model.horde] if self.model.horde else [])]
        if any(parameter.requires_grad for module in below for parameter in module.parameters()):
            if any(metric.on_maps for metric in self.metrics.values()):
                names.append("last_map")
            if self.model.horde:
                names.append("orders")
        return names

    def forward(self, encoded: Tensors, targets: Tensor) -> dict[str, Tensor]:
        features = self.model.neck(encoded["descriptor"])
        terms: dict[str, Any] = {}
        if self.settings.softmax:
            logits, smoothing = self.model.classify(features), self.settings.label_smoothing
            entropy = nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing)
            terms["softmax"] = self.settings.softmax * entropy
        metric: Any
        for name, metric in self.metrics.items():
            if not metric.on_maps:
                terms[name] = metric.weight * metric(unit(features), targets)
            elif "last_map" in encoded:
                terms[name] = metric.weight * metric(encoded["last_map"].to(features.dtype).flatten(1), targets)
        if "orders" in encoded:
            orders: Any = zip(encoded["orders"].unbind(1), self.of_orders, strict=True)
            terms["horde"] = sum(m.weight * m(x, targets) for x, own in orders for m in own.children())
        return terms | {"loss": sum(terms.values(), features.new_zeros(()))}
