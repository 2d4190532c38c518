"""How the kernels divide a matrix, so that they fit a card's shared memory."""

from dataclasses import dataclass

_LARGEST_WHOLE, _SMALLEST = 128, 32
# An A100 allows a program 163 KB and an H100 227 KB. The cards of the GeForce and L series allow 99 KB.
_ROOMY = 160 * 1024


@dataclass(frozen=True)
class Tiling:
    """A program takes one `tile`, in slices of `depth` columns. With no tile it takes a matrix of `size` whole."""

    size: int
    tile: int | None
    warps: int
    stages: int
    depth: int = 32

    @property
    def constants(self) -> dict[str, int]:
        if self.tile is None:
            return {"SIZE": self.size}
        return {"SIZE": self.size, "TILE": self.tile, "DEPTH": self.depth}

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}

    @property
    def programs(self) -> int:
        """For each matrix."""
        return (self.size // (self.tile or self.size)) ** 2


def padded_size(d: int) -> int:
    if d <= _LARGEST_WHOLE:
        return max(_SMALLEST, 1 << (d - 1).bit_length())
    return -(-d // _LARGEST_WHOLE) * _LARGEST_WHOLE


def tiling_for(d: int, shared_bytes: int) -> Tiling:
    size, is_roomy = padded_size(d), shared_bytes >= _ROOMY
    if size < _LARGEST_WHOLE:
        return Tiling(size, None, warps=4, stages=1)
    if not is_roomy:
        return Tiling(size, 64, warps=4, stages=3)
    if size == _LARGEST_WHOLE:
        return Tiling(size, None, warps=8, stages=1)
    return Tiling(size, 128, warps=8, stages=3)
