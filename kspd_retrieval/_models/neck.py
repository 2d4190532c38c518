"""Defines the neck, which normalises a descriptor and compresses it to the embedding."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._errors import KSPDError
from .._pooling import random_signs, signed_sqrt, unit

_MOMENTUM = 0.1
# This leaves room for the paper's frozen pipeline, which projects 131,328 values to 4,096.
MAX_WEIGHTS = 600_000_000


def require_room(layer: str, inputs: int, outputs: int, remedy: str) -> None:
    """Raise a KSPDError if a linear layer of this size would have too many weights."""
    if inputs * outputs > MAX_WEIGHTS:
        raise KSPDError(
            f"The {layer} would have {inputs:,} x {outputs:,} weights, and the limit is {MAX_WEIGHTS:,}. {remedy}"
        )


def shares_of(stages: int, earlier: float = 0.5, token: float | None = None) -> list[float]:
    """Return the share of each part of a descriptor: the stages first, and then any token.

    Args:
        stages: The number of stages, 1 or 2.
        earlier: The earlier stage's fraction of what the token leaves to the stages.
        token: The token's share of the whole, or None if there is no token.
    """
    stage_shares = [earlier, 1 - earlier] if stages == 2 else [1.0]
    if token is None:
        return stage_shares
    return [(1 - token) * share for share in stage_shares] + [token]


class Standardise(nn.Module):
    """Batch normalisation with no affine part. Its outputs have a mean square length of 1.

    A KSPD value varies by only about 4e-4, so `BatchNorm1d` would be dominated by its epsilon and
    its initial variance. Here the epsilon is relative to the mean variance, and the first batch
    replaces the initial statistics.

    Args:
        size: The number of values in a vector.
        each: Whether each value is divided by its own standard deviation. Otherwise all values
            are divided by a common one.
    """

    mean: Tensor
    variance: Tensor
    batches: Tensor

    def __init__(self, size: int, each: bool) -> None:
        super().__init__()
        variance_size = size if each else 1
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.full((variance_size,), 1 / size))
        self.register_buffer("batches", torch.tensor(0))

    def _variance(self, centred: Tensor) -> Tensor:
        variance = centred.square().sum(0) / max(1, len(centred) - 1)
        if len(self.variance) > 1:
            return variance
        return variance.mean(0, keepdim=True)

    @torch.no_grad()
    def fit(self, x: Tensor) -> None:
        """Set the running statistics from the vectors `x`, (n, size)."""
        # With the plain mean, one image would be centred to zero, and two images to opposites.
        self.mean.copy_(x.sum(0) / (len(x) + 1))
        self.variance.copy_(self._variance(x - self.mean))
        # The next training batch must not replace these statistics, as a first batch would.
        self.batches.fill_(round(1 / _MOMENTUM))

    def _update_running(self, mean: Tensor, variance: Tensor) -> None:
        with torch.no_grad():
            momentum = (1 / self.batches.add_(1)).clamp_min(_MOMENTUM)
            for running, value in ((self.mean, mean), (self.variance, variance)):
                updated = running + momentum * (value - running)
                # Training skips a batch that overflowed in fp16, so its values are ignored here.
                running.copy_(torch.where(value.isfinite(), updated, running))

    def forward(self, x: Tensor) -> Tensor:
        if self.training and len(x) > 1:
            mean = x.mean(0)
            centred = x - mean
            variance = self._variance(centred)
            self._update_running(mean, variance)
        else:
            centred = x - self.mean
            variance = self.variance.to(x.dtype)
        floored_variance = variance + 1e-3 * variance.mean()
        return centred * (floored_variance * x.shape[1] + 1e-12).rsqrt()


class Neck(nn.Module):
    """Compresses descriptors (B, sum(sizes) + token_size) to (B, out_features).

    A descriptor consists of parts: one for each pooled stage, and then possibly the token. The
    neck normalises each part, scales it to its share, folds the stages' parts, and applies a linear
    layer. The output has unit length if there is a linear layer, or if `norm` is "centre".

    Folding keeps the linear layer small: on 131,328 values it would have 67 million weights. The
    values are multiplied by fixed random signs and summed into `sketch_dim` buckets. This is a
    count sketch, which keeps inner products in expectation.

    Args:
        sizes: The size of each stage's descriptor.
        norm: How each part is normalised. "batch" standardises each value, as the paper does.
            "centre" scales to unit length, subtracts the mean, and scales all values alike.
            "sqrt" takes the signed square root, at unit length. "none" does nothing.
        embed_dim: The size of the output. With 0, there is no folding and no linear layer.
        sketch_dim: The size to which a longer descriptor is folded. 0 turns folding off.
        token_size: The size of the token, or 0 if there is none. The token is never folded.
        weighed: Whether two stages get `shares` even when there is no token.

    Attributes:
        shares: Each part's share of the mean square length. The shares sum to 1, and a fit may
            change them. If this is None, the parts count equally.
        sketch_size: The number of values that the linear layer takes.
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
        self.stages = len(sizes)
        self.has_token = token_size > 0
        self.norm = norm
        self.sizes = list(sizes)
        if self.has_token:
            self.sizes.append(token_size)

        self.statistics = nn.ModuleList()
        if norm in ("batch", "centre"):
            self.statistics.extend(Standardise(size, each=norm == "batch") for size in self.sizes)

        unfolded_size = sum(sizes)
        self._folded = unfolded_size
        if embed_dim and sketch_dim:
            self._folded = min(unfolded_size, sketch_dim)
        self.sketch_size = self._folded + token_size
        self.out_features = embed_dim or self.sketch_size
        require_room("neck", self.sketch_size, embed_dim, "Lower embed_dim or sketch_dim.")

        signs = None
        if self._folded < unfolded_size:
            signs = random_signs(unfolded_size).to(torch.int8)
        self.register_buffer("signs", signs)

        shares = None
        if self.has_token:
            shares = torch.tensor(shares_of(self.stages, token=0.5))
        elif weighed and self.stages == 2:
            shares = torch.tensor(shares_of(self.stages))
        self.register_buffer("shares", shares)

        self.projection = nn.Linear(self.sketch_size, embed_dim, bias=False) if embed_dim else None

    def _parts(self, descriptors: Tensor) -> list[Tensor]:
        """Split descriptors into parts, and apply the steps of `norm` that need no statistics."""
        dtype = torch.promote_types(descriptors.dtype, torch.float32)
        parts = descriptors.to(dtype).split(self.sizes, 1)
        if self.norm == "sqrt":
            return [signed_sqrt(part) for part in parts]
        if self.norm == "centre":
            return [unit(part) for part in parts]
        return list(parts)

    def fit_statistics(self, descriptors: Tensor) -> None:
        """Set the means and variances that `norm` uses, if any, from a sample of descriptors."""
        for standardise, part in zip(self.statistics, self._parts(descriptors), strict=False):
            assert isinstance(standardise, Standardise)
            standardise.fit(part)

    def normalised(self, descriptors: Tensor) -> list[Tensor]:
        """Return the parts of the descriptors, each normalised as `norm` says."""
        parts = self._parts(descriptors)
        if not self.statistics:
            return parts
        return [standardise(part) for standardise, part in zip(self.statistics, parts, strict=True)]

    def sketch(self, descriptors: Tensor) -> Tensor:
        """Normalise, scale and fold descriptors into the linear layer's input, (B, sketch_size)."""
        parts = self.normalised(descriptors)
        if self.shares is None:
            equal_scale = len(parts) ** -0.5
            parts = [part * equal_scale for part in parts]
        else:
            scales = self.shares.sqrt().unbind()
            parts = [part * scale for part, scale in zip(parts, scales, strict=True)]

        x = torch.cat(parts[: self.stages], 1)
        if self.signs is not None:
            padding = -x.shape[1] % self._folded
            padded = nn.functional.pad(x * self.signs, (0, padding))
            x = padded.unflatten(1, (-1, self._folded)).sum(1)
        if self.has_token:
            x = torch.cat([x, parts[-1]], 1)
        return x

    def project(self, descriptors: Tensor) -> Tensor:
        """Return the neck's output before it is scaled to unit length."""
        with torch.autocast(descriptors.device.type, enabled=False):
            x = self.sketch(descriptors)
            if self.projection is None:
                return x
            return nn.functional.linear(x, self.projection.weight.to(x.dtype))

    def forward(self, descriptors: Tensor) -> Tensor:
        x = self.project(descriptors)
        if self.projection is not None or self.norm == "centre":
            return unit(x)
        return x
