"""Gathers the statistics that a closed-form fit needs, from a stream of labelled vectors.

The second moments of 16,384 values would take a gigabyte, and their eigenvectors would take an
hour. So a sample of the vectors provides a basis, and every vector is projected on that basis
before it is counted. If the sample contains all the vectors, the result is exact.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._linalg import product

# The most values in the classes' sums. With more than 32,768 classes, this shortens the basis.
_VALUES_FOR_CLASSES = 2**27
_ROWS_AT_ONCE = 1024

Labelled = tuple[Tensor, Tensor]
"""Vectors (n, d), and the index of each one's class, (n,)."""


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` through `product`, which keeps full precision and is faster on some CPUs."""
    return product(a[None], b[None])[0]


def _strongest(scatter: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Return up to `most` eigenvalues, the largest first, and their eigenvectors as rows.

    Eigenvalues that are small enough to be rounding errors are left out.
    """
    values, vectors = torch.linalg.eigh(scatter.double())
    threshold = max(values[-1].item() * 1e-6, 1e-12)
    k = min(most, int((values > threshold).sum()))
    return values.flip(0)[:k], vectors[:, len(values) - k :].flip(1).T


def principal_directions(x: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Find up to `most` principal directions of the rows of `x`, (n, d), without centring them.

    Returns:
        The orthonormal directions (k, d), the strongest first, and the mean square along each.
    """
    if not x.numel():
        return x[:0], x.new_zeros(0)
    # Only the smaller of `x xᵀ` and `xᵀ x` is decomposed, so either n or d may be very large.
    is_wide = len(x) < x.shape[1]
    scatter = matmul(x, x.T) if is_wide else matmul(x.T, x)
    values, vectors = _strongest(scatter, most)
    values = values.to(x.dtype)
    vectors = vectors.to(x.dtype).contiguous()
    if not len(values):
        return x[:0], values
    if is_wide:  # The eigenvectors of `x xᵀ` say how to combine the rows into each direction.
        vectors = matmul(vectors / values.sqrt()[:, None], x)
    return vectors, values / len(x)


@dataclass(frozen=True)
class Moments:
    """The first and second moments of labelled vectors, along their k principal directions.

    Attributes:
        directions: (k, d), orthonormal, the strongest first.
        squares: (k,), the sum of each squared coordinate over all vectors. These are all the
            second moments, because the products of two different coordinates sum to zero.
        sums: (classes, k), the sum of the coordinates of each class's vectors.
        counts: (classes,), the number of vectors in each class.
        mean_square: The mean squared length of the vectors, before they were projected.
    """

    directions: Tensor
    squares: Tensor
    sums: Tensor
    counts: Tensor
    mean_square: float


def in_blocks(batches: Iterable[Labelled]) -> Iterator[Labelled]:
    """Join small batches into larger ones, because a matrix product with few rows is slow."""
    vectors: list[Tensor] = []
    targets: list[Tensor] = []
    for batch_vectors, batch_targets in batches:
        vectors.append(batch_vectors)
        targets.append(batch_targets)
        if sum(map(len, targets)) >= _ROWS_AT_ONCE:
            yield torch.cat(vectors), torch.cat(targets)
            vectors, targets = [], []
    if targets:
        yield torch.cat(vectors), torch.cat(targets)


def _add_to_classes(sums: Tensor, coordinates: Tensor, targets: Tensor) -> None:
    """Add each row of `coordinates` to its class's row of `sums`, in place."""
    # This uses a product, because on a GPU `index_add_` adds in a different order in each run.
    present, places = targets.unique(return_inverse=True)
    is_member = places == torch.arange(len(present), device=coordinates.device)[:, None]
    sums[present] += is_member.to(coordinates.dtype) @ coordinates


def moments_of(sample: Labelled, classes: int, others: Iterable[Labelled] = ()) -> Moments:
    """Gather the moments of `sample` and `others` together, on the sample's device.

    Args:
        sample: The vectors that provide the basis.
        classes: The number of classes.
        others: Batches of further vectors, which are read once and not kept.
    """
    vectors, targets = sample
    directions, variances = principal_directions(vectors, max(1, _VALUES_FOR_CLASSES // classes))
    sums = vectors.new_zeros(classes, len(directions))
    counts = targets.new_zeros(classes)
    squared_lengths = vectors.new_zeros((), dtype=torch.float64)

    def accumulate(block: Tensor, block_targets: Tensor) -> Tensor:
        """Add a block of vectors to the totals, and return their coordinates in the basis."""
        coordinates = matmul(block, directions.T) if len(directions) else block[:, :0]
        _add_to_classes(sums, coordinates, block_targets)
        counts.add_(block_targets.bincount(minlength=classes))
        squared_lengths.add_(block.square().sum())
        return coordinates

    for block in zip(vectors.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True):
        accumulate(*block)
    squares = variances * len(vectors)

    scatter = None
    for block in in_blocks(others):
        coordinates = accumulate(*block)
        if coordinates.numel():
            if scatter is None:
                scatter = torch.diag(squares.double())
            scatter += matmul(coordinates.T, coordinates)

    if scatter is not None:
        # Rotate the basis, from the sample's principal directions to those of all the vectors.
        squares, rotation = _strongest(scatter, len(scatter))
        squares = squares.to(vectors.dtype).contiguous()
        rotation = rotation.to(vectors.dtype).contiguous()
        directions = matmul(rotation, directions)
        sums = matmul(sums, rotation.T)
    return Moments(directions, squares, sums, counts, squared_lengths.item() / int(counts.sum()))
