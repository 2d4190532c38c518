"""From the pools' descriptor to the embedding: normalise, fold, project."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._errors import KSPDError
from .._pooling import random_signs, signed_sqrt, unit

_MOMENTUM = 0.1
# Room for the paper's frozen pipeline, which projects 131,328 values to 4,096.
MAX_WEIGHTS = 600_000_000


def require_room(layer: str, inputs: int, outputs: int, remedy: str) -> None:
    if inputs * outputs > MAX_WEIGHTS:
        raise KSPDError(
            f"The {layer} would have {inputs:,} x {outputs:,} weights, and the limit is {MAX_WEIGHTS:,}. {remedy}"
        )


def keep_inputs(layer: nn.Linear, count: int) -> None:
    """Cut a linear layer down to its first inputs, in place."""
    layer.in_features, layer.weight.data = count, layer.weight.data[:, :count].clone()


def shares_of(stages: int, earlier: float = 0.5, token: float | None = None) -> list[float]:
    """Each part's share of a descriptor: `token` of the whole, and `earlier` of what that leaves to the stages."""
    of_stages = [earlier, 1 - earlier] if stages == 2 else [1.0]
    return of_stages if token is None else [*((1 - token) * share for share in of_stages), token]


class Standardise(nn.Module):
    """Batch normalisation with no affine part, to a mean square length of 1.

    A KSPD value varies by about 4e-4, where `BatchNorm1d` would see little but its epsilon and its initial
    variance. Here the epsilon is relative, and the first batch replaces the initial statistics.

    Args:
        each: Scale each value by its own deviation, and not all by their common one.
    """

    mean: Tensor
    variance: Tensor
    batches: Tensor

    def __init__(self, size: int, each: bool) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.full((size if each else 1,), 1 / size))
        self.register_buffer("batches", torch.tensor(0))

    def _variance(self, centred: Tensor) -> Tensor:
        variance = centred.square().sum(0) / max(1, len(centred) - 1)
        return variance if len(self.variance) > 1 else variance.mean(0, keepdim=True)

    @torch.no_grad()
    def fit(self, x: Tensor) -> None:
        # With the plain mean, one image would centre to zero, and two to opposites.
        self.mean.copy_(x.sum(0) / (len(x) + 1))
        self.variance.copy_(self._variance(x - self.mean))
        self.batches.fill_(round(1 / _MOMENTUM))

    def forward(self, x: Tensor) -> Tensor:
        if self.training and len(x) > 1:
            mean = x.mean(0)
            centred = x - mean
            variance = self._variance(centred)
            with torch.no_grad():
                momentum = (1 / self.batches.add_(1)).clamp_min(_MOMENTUM)
                for running, value in ((self.mean, mean), (self.variance, variance)):
                    # A batch that overflowed in fp16 is skipped, and must leave no trace.
                    running.copy_(torch.where(value.isfinite(), running + momentum * (value - running), running))
        else:
            centred, variance = x - self.mean, self.variance.to(x.dtype)
        return centred * ((variance + 1e-3 * variance.mean()) * x.shape[1] + 1e-12).rsqrt()


class Neck(nn.Module):
    """(B, sum(sizes)) to (B, out_features), at unit length or, under the paper's norms, near it.

    `norm` acts on each stage's descriptor:

        batch    standardise each value, as the paper does
        centre   scale to unit length, subtract the mean, and scale all values alike
        sqrt     signed square root, then unit length
        none     nothing

    A linear layer on 131,328 values would have 67 million weights. So the descriptor is first folded to
    `sketch_dim` values under fixed random signs: a count sketch, which keeps inner products in expectation.

    Args:
        token_size: The descriptor ends in a token of this size. It is normalised as the stages are, and never folded.
        weighed: Whether the parts have `shares`, which a fit may change. Otherwise they count equally.

    Attributes:
        shares: Of the mean square length, for each stage and any token. They sum to 1.
        sketch_size: How many values the linear layer takes.
    """

    signs: Tensor | None
    shares: Tensor | None

    def __init__(
        self,
        sizes: Sequence[int],
        norm: str,
        embed_dim: int,
        sketch_dim: int,
        token_size: int = 0,
        weighed: bool = False,
    ) -> None:
        super().__init__()
        self.stages, self.has_token = len(sizes), token_size > 0
        self.sizes, self.norm = [*sizes, token_size] if token_size else list(sizes), norm
        standardised = self.sizes if norm in ("batch", "centre") else []
        self.statistics = nn.ModuleList(Standardise(size, norm == "batch") for size in standardised)
        whole = sum(sizes)
        self._folded = min(whole, sketch_dim or whole) if embed_dim else whole
        self.sketch_size = self._folded + token_size
        self.out_features = embed_dim or self.sketch_size
        require_room("neck", self.sketch_size, embed_dim, "Lower embed_dim or sketch_dim.")
        self.register_buffer("signs", random_signs(whole).to(torch.int8) if self._folded < whole else None)
        shares = shares_of(self.stages, token=0.5 if token_size else None)
        self.register_buffer("shares", torch.tensor(shares) if token_size or (weighed and len(shares) > 1) else None)
        self.projection = nn.Linear(self.sketch_size, embed_dim, bias=False) if embed_dim else None

    def simplify(self) -> None:
        """Drop the token and the shares. The projection stays the same parameter, for an optimizer's sake."""
        self.sizes, self.statistics = self.sizes[: self.stages], self.statistics[: self.stages]
        self.shares, self.has_token, self.sketch_size = None, False, self._folded
        if self.projection is None:
            self.out_features = self.sketch_size
        else:
            keep_inputs(self.projection, self.sketch_size)

    def _parts(self, descriptors: Tensor) -> list[Tensor]:
        parts = descriptors.to(torch.promote_types(descriptors.dtype, torch.float32)).split(self.sizes, 1)
        if self.norm == "sqrt":
            return [signed_sqrt(part) for part in parts]
        return [unit(part) if self.norm == "centre" else part for part in parts]

    def fit_statistics(self, descriptors: Tensor) -> None:
        for standardise, part in zip(self.statistics, self._parts(descriptors), strict=False):
            assert isinstance(standardise, Standardise)
            standardise.fit(part)

    def normalised(self, descriptors: Tensor) -> list[Tensor]:
        """Each stage's descriptor and any token, under `norm`."""
        parts = self._parts(descriptors)
        if not self.statistics:
            return parts
        return [standardise(part) for standardise, part in zip(self.statistics, parts, strict=True)]

    def sketch(self, descriptors: Tensor) -> Tensor:
        """What the linear layer takes: (B, sketch_size)."""
        parts = self.normalised(descriptors)
        scales = [len(parts) ** -0.5] * len(parts) if self.shares is None else self.shares.sqrt().unbind()
        parts = [part * scale for part, scale in zip(parts, scales, strict=True)]
        x = torch.cat(parts[: self.stages], 1)
        if self.signs is not None:
            padded = nn.functional.pad(x * self.signs, (0, -x.shape[1] % self._folded))
            x = padded.unflatten(1, (-1, self._folded)).sum(1)
        return torch.cat([x, parts[-1]], 1) if self.has_token else x

    def project(self, descriptors: Tensor) -> Tensor:
        """The output, before it is scaled to unit length."""
        with torch.autocast(descriptors.device.type, enabled=False):
            x = self.sketch(descriptors)
            return x if self.projection is None else nn.functional.linear(x, self.projection.weight.to(x.dtype))

    def forward(self, descriptors: Tensor) -> Tensor:
        x = self.project(descriptors)
        return x if self.projection is None and self.norm != "centre" else unit(x)
