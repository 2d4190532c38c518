"""The head and the losses as one module, which sees the whole batch on every process."""

from typing import Any

from torch import Tensor, nn

from .._models import Name, PooledNet, Tensors
from .._pooling import unit
from .losses import Metric
from .recipe import Recipe


class Objective(nn.Module):
    """Turns the encoder's outputs for a batch into the terms of the loss.

    It contains every weight of a run. Checkpoints depend on the weights' names and on their order.

    Attributes:
        metrics: The recipe's metric losses, by name.
        of_orders: For each of HORDE's orders, its own copies of the losses that act on embeddings.
    """

    def __init__(self, model: PooledNet, recipe: Recipe, classes: int) -> None:
        super().__init__()
        self.model = model
        self.settings = recipe.loss
        channels = model.backbone.channels[-1]

        def create_losses(embed_dim: int) -> dict[str, Metric]:
            return {
                name: Metric(name, settings, classes, embed_dim, channels)
                for name, settings in recipe.metric_losses.items()
            }

        self.metrics = nn.ModuleDict(create_losses(model.neck.out_features))
        self.of_orders = nn.ModuleList()
        if model.horde:
            for _ in model.horde.projections:
                losses = create_losses(model.horde.embed_dim)
                on_embeddings = {name: loss for name, loss in losses.items() if not loss.on_maps}
                self.of_orders.append(nn.ModuleDict(on_embeddings))
        self.to(next(model.parameters()).device)

    def inputs(self) -> list[Name]:
        """The names of the encoder outputs that `forward` needs.

        The feature map and HORDE's orders are left out while the backbone and HORDE are both
        frozen, since the terms that use them are then not trained.
        """
        names: list[Name] = ["descriptor"]
        weights = list(self.model.backbone.parameters())
        if self.model.horde:
            weights += self.model.horde.parameters()
        if any(weight.requires_grad for weight in weights):
            if any(metric.on_maps for metric in self.metrics.values()):
                names.append("last_map")
            if self.model.horde:
                names.append("orders")
        return names

    def forward(self, encoded: Tensors, targets: Tensor) -> dict[str, Tensor]:
        """Returns each weighted term of the loss by name, and their sum under "loss".

        Args:
            encoded: The outputs that `inputs` names, each with one row for each image.
            targets: The class numbers, of shape (batch,).
        """
        features = self.model.neck(encoded["descriptor"])
        terms: dict[str, Any] = {}
        if self.settings.softmax:
            logits = self.model.classify(features)
            smoothing = self.settings.label_smoothing
            entropy = nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing)
            terms["softmax"] = self.settings.softmax * entropy
        metric: Any
        for name, metric in self.metrics.items():
            if not metric.on_maps:
                terms[name] = metric.weight * metric(unit(features), targets)
            elif "last_map" in encoded:
                maps = encoded["last_map"].to(features.dtype).flatten(1)
                terms[name] = metric.weight * metric(maps, targets)
        if "orders" in encoded:
            order_terms = []
            for embeddings, losses in zip(encoded["orders"].unbind(1), self.of_orders, strict=True):
                for metric in losses.children():
                    order_terms.append(metric.weight * metric(embeddings, targets))
            terms["horde"] = sum(order_terms)
        return terms | {"loss": sum(terms.values(), features.new_zeros(()))}
