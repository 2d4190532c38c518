"""What all pools share: the channel reduction, fp32, the size limit and timm's pool interface."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from .._errors import KSPDError, require_count
from .vectors import local_descriptors

MAX_OUT_FEATURES = 2**22
MAX_WEIGHTS = 2**28
_WITHIN_IMAGES = 0.01
_ROWS_IN_A_BLOCK = 4096


class Pool(nn.Module):
    """A subclass names itself in `pool_type`, calls `set_size` before it allocates, and defines `aggregate`.

    Args:
        in_channels: The feature map's channels.
        reduce_to: A wider map first goes through a learned 1x1 convolution to this many. 0 keeps them all.
    """

    pool_type: ClassVar[str]
    out_features: int

    def __init__(self, in_channels: int, reduce_to: int = 0) -> None:
        super().__init__()
        require_count("in_channels", in_channels)
        require_count("reduce_to", reduce_to, 0)
        self.in_channels = in_channels
        self.channels = min(in_channels, reduce_to or in_channels)
        self.reduction = None
        if self.channels < in_channels:
            # Sums of disjoint groups of channels: orthogonal, and the same on every machine.
            groups = torch.arange(in_channels) % self.channels == torch.arange(self.channels)[:, None]
            self.reduction = nn.Parameter(groups / groups.sum(1, keepdim=True).sqrt())

    def set_size(self, out_features: int, weights: int = 0) -> None:
        if out_features > MAX_OUT_FEATURES or weights > MAX_WEIGHTS:
            raise KSPDError(
                f"On {self.channels} channels the {self.pool_type} pool would give {out_features:,} values an "
                f"image from {weights:,} weights; the limits are {MAX_OUT_FEATURES:,} and {MAX_WEIGHTS:,}. "
                "Lower its option reduce_to, or another that sets its size."
            )
        self.out_features = out_features

    def aggregate(self, x: Tensor) -> Tensor:
        """The pool's formula: (B, channels, H, W) to (B, out_features)."""
        raise NotImplementedError

    def normalize(self, pooled: Tensor) -> Tensor:
        """What the pool's authors apply after its formula."""
        return pooled

    def fit(self, descriptors: Tensor) -> None:
        """Start codebooks or mixtures from real local descriptors, (n, channels)."""

    @property
    def needs_data(self) -> bool:
        return self.reduction is not None or type(self).fit is not Pool.fit

    @torch.no_grad()
    def initialize(self, maps: Tensor) -> None:
        """Start from the feature maps of training images whatever the pool takes from data."""
        descriptors = local_descriptors(maps.float()).flatten(0, 1).contiguous()
        if self.reduction is not None:
            # The directions in which whole images differ matter most. Those within an image fill up the rest.
            # In fp32, the rounding of the strongest would turn the weakest.
            means = descriptors.unflatten(0, (len(maps), -1)).mean(1).cpu().double()
            blocks = (block.cpu().double() for block in descriptors.split(_ROWS_IN_A_BLOCK))
            within = sum(block.T @ block for block in blocks) / len(descriptors)
            directions = torch.linalg.eigh(means.T @ means / len(means) + _WITHIN_IMAGES * within).eigenvectors
            self.reduction.copy_(directions.flip(1)[:, : self.channels].T)
            descriptors = descriptors @ self.reduction.T
        self.fit(descriptors)

    def reduce(self, x: Tensor) -> Tensor:
        """The map that `aggregate` takes: checked, reduced, and in at least fp32."""
        if x.ndim != 4 or x.shape[1] != self.in_channels:
            raise KSPDError(
                f"The {self.pool_type} pool takes maps of the shape (B, {self.in_channels}, H, W), but got "
                f"{tuple(x.shape)}. Create it with the map's channel count, and put channels second."
            )
        if self.reduction is not None:  # An ordinary convolution, which may stay under autocast.
            x = nn.functional.conv2d(x, self.reduction[:, :, None, None].to(x.dtype))
        return x.to(torch.promote_types(x.dtype, torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.reduce(x)
        with torch.autocast(x.device.type, enabled=False):
            pooled = self.normalize(self.aggregate(reduced))
        # A model cast to half precision as a whole needs its own dtype back.
        return pooled if torch.is_autocast_enabled(x.device.type) else pooled.to(x.dtype)

    def feat_mult(self) -> float:
        return self.out_features / self.in_channels

    def is_identity(self) -> bool:
        return False

    def extra_repr(self) -> str:
        return f"in_channels={self.in_channels}, out_features={self.out_features}"
