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
    """The base class of every pool: a module from feature maps to descriptors.

    A subclass sets `pool_type` to its name, calls `set_size` in its constructor, and defines
    `aggregate`. The constructor's keyword-only arguments are the pool's options.

    Args:
        in_channels: The number of channels in the feature map.
        reduce_to: A map with more channels than this first goes through a learned 1x1 convolution.
            0 keeps all channels. `self.channels` is the number that remains.

    Raises:
        KSPDError: If an argument is not a whole number.

    Example:
        >>> class MinPool(kr.Pool):
        ...     pool_type = "min"
        ...
        ...     def __init__(self, in_channels):
        ...         super().__init__(in_channels)
        ...         self.set_size(self.channels)
        ...
        ...     def aggregate(self, x):
        ...         return x.amin((2, 3))
        >>> MinPool(64)(torch.rand(2, 64, 7, 7)).shape
        torch.Size([2, 64])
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
        """Declare the descriptor's size. Call this before you allocate large weights.

        Args:
            out_features: The number of values that `aggregate` returns for an image.
            weights: The number of weights that the pool is about to allocate.

        Raises:
            KSPDError: If there would be more than 2²² values, or more than 2²⁸ weights.
        """
        if out_features > MAX_OUT_FEATURES or weights > MAX_WEIGHTS:
            raise KSPDError(
                f"On {self.channels} channels the {self.pool_type} pool would give {out_features:,} values an "
                f"image from {weights:,} weights; the limits are {MAX_OUT_FEATURES:,} and {MAX_WEIGHTS:,}. "
                "Lower its option reduce_to, or another that sets its size."
            )
        self.out_features = out_features

    def aggregate(self, x: Tensor) -> Tensor:
        """Compute the pool's formula. Every subclass defines this.

        Args:
            x: The reduced feature maps, (B, channels, H, W), in at least fp32.

        Returns:
            The descriptors, (B, out_features).
        """
        raise NotImplementedError

    def normalize(self, pooled: Tensor) -> Tensor:
        """Post-process the descriptors. By default this does nothing.

        Args:
            pooled: What `aggregate` returned.

        Returns:
            A tensor of the same shape.
        """
        return pooled

    def fit(self, descriptors: Tensor) -> None:
        """Set a codebook or other weights from data. By default this does nothing.

        Args:
            descriptors: Reduced local descriptors of training images, (n, channels).
        """

    @property
    def needs_data(self) -> bool:
        return self.reduction is not None or type(self).fit is not Pool.fit

    @torch.no_grad()
    def initialize(self, maps: Tensor) -> None:
        """Fit the channel reduction, and then call `fit`. `fit_head` and training call this for you.

        Args:
            maps: Feature maps of training images, (B, in_channels, H, W).
        """
        descriptors = local_descriptors(maps.float()).flatten(0, 1).contiguous()
        if self.reduction is not None:
            # The directions in which whole images differ matter most. Those in which positions differ
            # fill the remaining channels. In fp32, rounding would corrupt the weakest directions.
            means = descriptors.unflatten(0, (len(maps), -1)).mean(1).cpu().double()
            blocks = (block.cpu().double() for block in descriptors.split(_ROWS_IN_A_BLOCK))
            within = sum(block.T @ block for block in blocks) / len(descriptors)
            between = means.T @ means / len(means)
            directions = torch.linalg.eigh(between + _WITHIN_IMAGES * within).eigenvectors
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

    # timm asks these two of every global pool.

    def feat_mult(self) -> float:
        return self.out_features / self.in_channels

    def is_identity(self) -> bool:
        return False

    def extra_repr(self) -> str:
        return f"in_channels={self.in_channels}, out_features={self.out_features}"
