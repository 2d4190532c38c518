"""pytorch-metric-learning's losses and miners, by name."""

import copy
import inspect
import math
from importlib.metadata import version
from types import ModuleType
from typing import Any, TypeVar

import torch
from pytorch_metric_learning import distances, losses, miners
from torch import Tensor, nn

from .._errors import KSPDError, require_choice
from .._matching import emd, mmd
from .._plugins import Registry
from .recipe import MetricLoss

M = TypeVar("M", bound=nn.Module)
_SET_DISTANCES = {"mmd": mmd, "emd": lambda a, b: emd(a, b, blur=0.05)}


def _classes(module: ModuleType) -> dict[str, type]:
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, nn.Module) and not name.startswith("Base")
    }


def _check_loss(name: str, value: Any) -> None:
    if not (isinstance(value, type) and issubclass(value, nn.Module)):
        raise KSPDError(f"A loss is a subclass of torch.nn.Module, and {value!r} is none. Give the class itself.")


_LOSSES = Registry("loss", "kspd_retrieval.losses", _classes(losses), _check_loss)


def register_loss(loss: type[M]) -> type[M]:
    """Register a loss of your own under its class name. This also works as a decorator.

    A recipe can then use it as `loss.metric.NAME`.

    Args:
        loss: A module class. Its `forward` takes embeddings of unit length and their class numbers,
            and returns one value. Its constructor gets the recipe's `options`. It also gets
            `num_classes` and `embedding_size`, if it has arguments with those names.

    Returns:
        The same class.

    Raises:
        KSPDError: If the class is not a module, or pytorch-metric-learning has a loss of that name.

    Example:
        >>> @kr.register_loss
        ... class SpreadLoss(torch.nn.Module):
        ...     def forward(self, embeddings, labels):
        ...         return embeddings.mean(0).square().sum()
    """
    _LOSSES.add(getattr(loss, "__name__", ""), loss)
    return loss


def require_loss(name: str) -> None:
    _LOSSES[name]


def _create(kind: str, cls: type, options: dict[str, Any], **offered: Any) -> Any:
    """Call `cls` with `options`, and with those `offered` arguments that it asks for."""
    asked = {key for base in cls.__mro__ for key in inspect.signature(base).parameters}
    accepted = {key: value for key, value in offered.items() if key in asked}
    try:
        return cls(**accepted | options)
    except (TypeError, ValueError, AssertionError) as error:
        own = [key for key in inspect.signature(cls).parameters if key not in ("args", "kwargs")]
        raise KSPDError(
            f"Cannot make the {kind} {cls.__name__}: {error}. Its options are: {', '.join(own)}."
        ) from error


def _create_distance(name: str, channels: int) -> nn.Module:
    between_vectors = _classes(distances)
    require_choice("distance", name, [*_SET_DISTANCES, *between_vectors])
    if name in _SET_DISTANCES:
        return _SetDistance(name, channels)
    return _create("distance", between_vectors[name], {})


def _create_miner(name: str, options: dict[str, Any]) -> nn.Module:
    known = _classes(miners)
    require_choice("miner", name, known)
    return _create("miner", known[name], options)


def _with_margin_in_degrees(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Convert ArcFace's margin to radians for version 3 of the library. Version 2 takes degrees.

    A margin up to π is taken to be in radians already.
    """
    margin = options.get("margin")
    wants_radians = name.endswith("ArcFaceLoss") and not version("pytorch-metric-learning").startswith("2.")
    if wants_radians and isinstance(margin, int | float) and margin > math.pi:
        return options | {"margin": math.radians(margin)}
    return options


class _SetDistance(distances.BaseDistance):
    """A distance between feature maps. The library takes only rows, so a map comes flattened."""

    def __init__(self, name: str, channels: int) -> None:
        super().__init__(normalize_embeddings=False)
        self.between, self.channels = _SET_DISTANCES[name], channels

    def _maps(self, rows: Tensor) -> Tensor:
        return rows.view(len(rows), self.channels, -1, 1)

    def compute_mat(self, query_emb: Tensor, ref_emb: Tensor) -> Tensor:
        return self.between(self._maps(query_emb)[:, None], self._maps(ref_emb)[None])

    def pairwise_distance(self, query_emb: Tensor, ref_emb: Tensor) -> Tensor:
        return self.between(self._maps(query_emb), self._maps(ref_emb))


class Metric(nn.Module):
    """One metric loss with its miner. It takes embeddings, or under a set distance flattened maps."""

    position: Tensor

    def __init__(self, name: str, settings: MetricLoss, classes: int, size: int, channels: int) -> None:
        super().__init__()
        self.weight = settings.weight
        self.on_maps = settings.distance in _SET_DISTANCES
        shared = {}  # The loss and its miner measure with the same distance.
        if settings.distance is not None:
            shared["distance"] = _create_distance(settings.distance, channels)
        options = _with_margin_in_degrees(name, settings.options) | shared
        self.loss = _create("loss", _LOSSES[name], options, num_classes=classes, embedding_size=size)
        self.miner = None
        if settings.miner:
            self.miner = _create_miner(settings.miner, settings.miner_options | shared)
        has_proxies = any(weight.ndim > 1 for weight in self.loss.parameters())
        self.needs_pairs = not has_proxies
        if self.on_maps and (settings.memory or not self.needs_pairs):
            raise KSPDError(f"The distance {settings.distance} needs a pair loss with no memory, as ContrastiveLoss.")
        if settings.memory:
            self.loss, self.miner = self._with_memory(name, size, settings.memory), None
        # Version 2 of the library keeps its queue's position outside `state_dict`, where a resume would lose it.
        self.register_buffer("position", torch.zeros(2, dtype=torch.long))
        self._try_out(name, channels if self.on_maps else size)

    def _with_memory(self, name: str, size: int, memory: int) -> nn.Module:
        refusal = KSPDError(f"{name} takes no memory. Set that to 0, or use a pair loss such as MultiSimilarityLoss.")
        if not self.needs_pairs:
            raise refusal
        try:
            return losses.CrossBatchMemory(self.loss, size, memory, self.miner)
        except Exception as error:  # Version 2 of the library raises a bare one.
            raise refusal from error

    def _try_out(self, name: str, size: int) -> None:
        """The library takes any option, and fails on a wrong one only at the first step."""
        targets = torch.tensor([0, 0, 1, 1])[: getattr(self.loss, "memory_size", 4)]
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                copy.deepcopy(self)(torch.randn(len(targets), size, requires_grad=True), targets)
        except (TypeError, ValueError, AttributeError, AssertionError, RuntimeError) as error:
            raise KSPDError(
                f"The loss {name} fails on a batch of labelled embeddings: {error}. Check its miner and that its "
                "options are numbers; a distance goes in its key `distance`."
            ) from error

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        if not isinstance(self.loss, losses.CrossBatchMemory):
            if self.miner:
                return self.loss(x, targets, self.miner(x, targets))
            return self.loss(x, targets)
        if not x.isfinite().all():
            # A batch that overflowed in fp16 must not enter the memory, or it would spoil later steps.
            return x.sum()
        self.loss.queue_idx, self.loss.has_been_filled = self.position.tolist()
        value = self.loss(x, targets)
        self.position.copy_(torch.tensor([self.loss.queue_idx, self.loss.has_been_filled]))
        return value
