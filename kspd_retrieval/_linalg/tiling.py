"""Chooses how the Triton kernels divide a matrix, so that they fit in a GPU's shared memory."""

from dataclasses import dataclass

_SMALLEST = 32
_LARGEST_WHOLE = 128  # The largest matrix that one program can take without tiling.
# Large tiles need this much shared memory. An A100 allows a program 163 KB, and an H100 227 KB.
# Cards of the GeForce and L series allow only 99 KB.
_BYTES_FOR_LARGE_TILES = 160 * 1024
# Before the H100, whose products read shared memory, a whole matrix spills the registers.
_BYTES_FOR_WHOLE = 200 * 1024


@dataclass(frozen=True)
class Tiling:
    """The launch settings of the kernels. A program is one parallel instance of a kernel.

    Attributes:
        size: The side of a matrix after padding.
        tile: The side of the tile that one program computes, or None if it takes a whole matrix.
        warps, stages: Triton's `num_warps` and `num_stages`.
        depth: How many columns a program loads at a time, when it multiplies for a tile.
    """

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
        """The number of programs that are launched for each matrix."""
        if self.tile is None:
            return 1
        return (self.size // self.tile) ** 2


def padded_size(d: int) -> int:
    """Round a small side up to a power of two, and a large one up to a multiple of 128."""
    if d <= _LARGEST_WHOLE:
        next_power_of_two = 1 << (d - 1).bit_length()
        return max(_SMALLEST, next_power_of_two)
    return (d + _LARGEST_WHOLE - 1) // _LARGEST_WHOLE * _LARGEST_WHOLE


def tiling_for(d: int, shared_bytes: int) -> Tiling:
    """Choose the tiling of a d x d matrix, on a GPU that allows a program `shared_bytes`."""
    size = padded_size(d)
    if size < _LARGEST_WHOLE:
        return Tiling(size, None, warps=4, stages=1)
    if shared_bytes < (_BYTES_FOR_WHOLE if size == _LARGEST_WHOLE else _BYTES_FOR_LARGE_TILES):
        return Tiling(size, 64, warps=4, stages=3)
    if size == _LARGEST_WHOLE:
        return Tiling(size, None, warps=8, stages=1)
    return Tiling(size, 128, warps=8, stages=3)
