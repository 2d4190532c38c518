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
    """Let recipes name a loss of your own, as `loss.metric.NAME`, where NAME is the class's. Also a decorator.

    Args:
        loss: A module that takes embeddings of unit length and their classes' numbers, and returns one value.
            It is made with the recipe's `options`, and with `num_classes` and `embedding_size` if it asks for them.

    Raises:
        KSPDError: If it is no module, or pytorch-metric-learning has that name.
    """
    _LOSSES.add(getattr(loss, "__name__", ""), loss)
    return loss


def require_loss(name: str) -> None:
    _LOSSES[name]


def _create(kind: str, module: ModuleType, name: str, options: dict[str, Any], **offered: Any) -> Any:
    """`offered` arguments go to the classes that ask for them."""
    classes = {name: _LOSSES[name]} if module is losses else _classes(module)
    require_choice(kind, name, classes)
    asked = {key for base in classes[name].__mro__ for key in inspect.signature(base).parameters}
    try:
        return classes[name](**{key: value for key, value in offered.items() if key in asked} | options)
    except (TypeError, ValueError, AssertionError) as error:
        own = [key for key in inspect.signature(classes[name]).parameters if key not in ("args", "kwargs")]
        raise KSPDError(f"Cannot make the {kind} {name}: {error}. Its options are: {', '.join(own)}.") from error


def _with_margin_in_degrees(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Version 2 of the library takes ArcFace's margin in degrees, and version 3 in radians. Above π it is degrees."""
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


def multi_similarity(x: Tensor, targets: Tensor, alpha: float, beta: float, base: float) -> Tensor:
    """The library's `MultiSimilarityLoss` over all pairs. Its own lists the pairs first, which waits for a GPU."""
    rows = nn.functional.normalize(x)
    margins, same = rows @ rows.T - base, targets[:, None] == targets
    itself = torch.eye(len(x), dtype=torch.bool, device=x.device)

    def soft_maximum(exponents: Tensor, left_out: Tensor) -> Tensor:
        """`log(1 + Σ exp)` of each row."""
        return nn.functional.pad(exponents.masked_fill(left_out, -torch.inf), (0, 1)).logsumexp(1)

    pulls, pushes = soft_maximum(-alpha * margins, ~same | itself), soft_maximum(beta * margins, same)
    return (pulls / alpha + pushes / beta).mean()


class Metric(nn.Module):
    """One metric loss with its miner. It takes embeddings, or under a set distance flattened maps."""

    position: Tensor

    def __init__(self, name: str, settings: MetricLoss, classes: int, size: int, channels: int) -> None:
        super().__init__()
        self.weight, self.on_maps = settings.weight, settings.distance in _SET_DISTANCES
        shared = {}
        if settings.distance is not None:
            require_choice("distance", settings.distance, [*_SET_DISTANCES, *_classes(distances)])
            if self.on_maps:
                shared["distance"] = _SetDistance(settings.distance, channels)
            else:
                shared["distance"] = _create("distance", distances, settings.distance, {})
        sizes = {"num_classes": classes, "embedding_size": size}
        self.loss = _create("loss", losses, name, _with_margin_in_degrees(name, settings.options) | shared, **sizes)
        self.miner = settings.miner and _create("miner", miners, settings.miner, settings.miner_options | shared)
        self.needs_pairs = not any(p.ndim > 1 for p in self.loss.parameters())  # Proxies stand in for pairs.
        if self.on_maps and (settings.memory or not self.needs_pairs):
            raise KSPDError(f"The distance {settings.distance} needs a pair loss with no memory, as ContrastiveLoss.")
        if settings.memory:
            self.loss, self.miner = self._with_memory(name, size, settings.memory), None
        # Version 2 of the library keeps its queue's position outside `state_dict`, where a resume would lose it.
        self.register_buffer("position", torch.zeros(2, dtype=torch.long))
        is_plain = not (settings.miner or settings.memory or shared) and {"alpha", "beta", "base"} >= {
            *settings.options
        }
        self._over_all_pairs = name == "MultiSimilarityLoss" and is_plain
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
        if self._over_all_pairs:
            return multi_similarity(x, targets, self.loss.alpha, self.loss.beta, self.loss.base)
        if not isinstance(self.loss, losses.CrossBatchMemory):
            return self.loss(x, targets, self.miner(x, targets)) if self.miner else self.loss(x, targets)
        if not x.isfinite().all():  # A batch that overflowed in fp16 would spoil every step until it left the memory.
            return x.sum()
        self.loss.queue_idx, self.loss.has_been_filled = self.position.tolist()
        value = self.loss(x, targets)
        self.position.copy_(torch.tensor([self.loss.queue_idx, self.loss.has_been_filled]))
        return value
