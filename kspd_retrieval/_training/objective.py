"""The model and its losses as one module, which sees the global batch on every process."""

from typing import Any

import torch
from torch import Tensor, nn

from .._distributed import Processes
from .._embedding import Feed
from .._pooling import unit
from .losses import Metric
from .recipe import Recipe


class _Gather(torch.autograd.Function):
    """Every process computes the same loss from the gathered batch, so each already holds the whole gradient.

    It keeps its own rows, times the number of processes, which DDP's mean over them divides out again.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, processes: Processes) -> Tensor:
        ctx.processes = processes
        return processes.gather(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad[ctx.processes.share(len(grad))] * ctx.processes.count, None


class Objective(nn.Module):
    """Inputs and targets to the weighted terms of the loss, by name.

    A loss's own proxies stay in step between processes only inside the one module that DDP wraps.
    """

    def __init__(self, feed: Feed, recipe: Recipe, classes: int) -> None:
        super().__init__()
        self.feed, self.model, self.settings = feed, feed.model, recipe.loss
        model, channels = feed.model, feed.model.backbone.channels[-1]
        self.metrics, self.of_orders = nn.ModuleDict(), nn.ModuleList()
        for name, settings in recipe.metric_losses.items():
            self.metrics[name] = Metric(name, settings, classes, model.neck.out_features, channels)
        if horde := model.horde:
            for _ in horde.projections:
                own = {n: Metric(n, s, classes, horde.embed_dim, channels) for n, s in recipe.metric_losses.items()}
                self.of_orders.append(nn.ModuleDict({name: loss for name, loss in own.items() if not loss.on_maps}))
        self.to(feed.processes.device)

    def _gathered(self, x: Tensor) -> Tensor:
        return x if self.feed.processes.count == 1 else _Gather.apply(x, self.feed.processes)

    def forward(self, tensors: list[Tensor], targets: Tensor, seed: int, described: bool) -> dict[str, Tensor]:
        """`tensors` is this process's share of the feed's inputs, or if `described` the batch's descriptors."""
        model: Any = self.model
        torch.manual_seed(seed + 1 + self.feed.processes.rank)
        maps = [] if described else self.feed.maps(tensors)
        torch.manual_seed(seed)  # From here on every process must draw alike.
        with torch.autocast(targets.device.type, enabled=False):  # bf16 would also round a loss's proxies, in place.
            features = model.neck(tensors[0] if described else self._gathered(model.describe(maps)))
            terms: dict[str, Any] = {}
            if self.settings.softmax:
                smoothing = self.settings.label_smoothing
                entropy = nn.functional.cross_entropy(model.classify(features), targets, label_smoothing=smoothing)
                terms["softmax"] = self.settings.softmax * entropy
            # Stage one freezes the maps, and with them the terms that act on the maps alone.
            moving = bool(maps) and any(p.requires_grad for p in (*model.backbone.parameters(), *self._horde()))
            metric: Any
            for name, metric in self.metrics.items():
                if not metric.on_maps:
                    terms[name] = metric.weight * metric(unit(features), targets)
                elif moving:
                    terms[name] = metric.weight * metric(self._gathered(maps[-1]).flatten(1), targets)
            if model.horde and moving:
                orders = zip(self._gathered(model.horde(maps[-1])).unbind(1), self.of_orders, strict=True)
                terms["horde"] = sum(m.weight * m(x, targets) for x, own in orders for m in own.children())
            # DDP waits for every trainable weight, also for one that an empty miner left out of this loss.
            idle = [p.sum() for p in (*self.metrics.parameters(), *self.of_orders.parameters()) if p.ndim < 2]
            return terms | {"loss": sum(terms.values(), 0 * sum(idle, features.sum()))}

    def _horde(self) -> list[nn.Parameter]:
        return list(self.model.horde.parameters()) if self.model.horde else []
