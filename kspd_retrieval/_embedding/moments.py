"""All that a closed-form fit needs to know of labelled vectors, gathered from a stream in bounded memory.

The second moments of 16,384 values would take a gigabyte, and their eigenvectors an hour. So a sample of the
vectors gives a basis, and every vector is counted within that basis. Where the sample is everything, this is exact.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._linalg import product

_VALUES_FOR_CLASSES = 2**27  # Past 32,768 classes, this shortens the basis.
_ROWS_AT_ONCE = 1024

Labelled = tuple[Tensor, Tensor]
"""Vectors (n, d), and the number of each one's class."""


def times(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, through the faster product where there is one."""
    return product(a[None], b[None])[0]


def _strongest(scatter: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Up to `most` eigenvalues that are more than rounding, the largest first, and their eigenvectors as rows."""
    values, vectors = torch.linalg.eigh(scatter.double())
    k = min(most, int((values > max(values[-1].item() * 1e-6, 1e-12)).sum()))
    return values.flip(0)[:k], vectors[:, len(values) - k :].flip(1).T


def principal_directions(x: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Up to `most` orthonormal directions (k, d) of the rows of (n, d), and the mean square along each."""
    if not x.numel():
        return x[:0], x.new_zeros(0)
    wide = len(x) < x.shape[1]  # The smaller of `x xᵀ` and `xᵀ x` serves, so one side may be very long.
    values, vectors = _strongest(times(x, x.T) if wide else times(x.T, x), most)
    values, vectors = values.to(x.dtype), vectors.to(x.dtype).contiguous()
    if not len(values):
        return x[:0], values
    return times(vectors / values.sqrt()[:, None], x) if wide else vectors, values / len(x)


@dataclass(frozen=True)
class Moments:
    """The first and second moments of n vectors, along their principal directions.

    Attributes:
        directions: (k, d), orthonormal, the strongest first.
        squares: (k,), the sum over the vectors of the squared coordinate. Two coordinates' products sum to zero.
        sums: (classes, k), the sum of each class's coordinates.
        counts: (classes,), the size of each class.
        mean_square: Of the vectors' whole length.
    """

    directions: Tensor
    squares: Tensor
    sums: Tensor
    counts: Tensor
    mean_square: float


def _in_blocks(batches: Iterable[Labelled]) -> Iterator[Labelled]:
    """Small batches joined, since a product of few rows is slow."""
    vectors, targets = list[Tensor](), list[Tensor]()
    for batch in batches:
        vectors.append(batch[0])
        targets.append(batch[1])
        if sum(map(len, targets)) >= _ROWS_AT_ONCE:
            yield torch.cat(vectors), torch.cat(targets)
            vectors, targets = [], []
    if targets:
        yield torch.cat(vectors), torch.cat(targets)


def _add_to_classes(sums: Tensor, z: Tensor, targets: Tensor) -> None:
    """Unlike `index_add_`, a product adds in the same order in every run on a GPU."""
    present, places = targets.unique(return_inverse=True)
    members = places == torch.arange(len(present), device=z.device)[:, None]
    sums[present] += members.to(z.dtype) @ z


def moments_of(sample: Labelled, classes: int, others: Iterable[Labelled] = ()) -> Moments:
    """The moments of the sample and the others together, on the sample's device."""
    vectors, targets = sample
    directions, variances = principal_directions(vectors, max(1, _VALUES_FOR_CLASSES // classes))
    sums = vectors.new_zeros(classes, len(directions))
    counts = targets.new_zeros(classes)
    length_squares = vectors.new_zeros((), dtype=torch.float64)

    def count(x: Tensor, numbers: Tensor) -> Tensor:
        z = times(x, directions.T) if len(directions) else x[:, :0]
        _add_to_classes(sums, z, numbers)
        counts.add_(numbers.bincount(minlength=classes))
        length_squares.add_(x.square().sum())
        return z

    for block in zip(vectors.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True):
        count(*block)
    squares = variances * len(vectors)
    scatter = None
    for block in _in_blocks(others):
        z = count(*block)
        if z.numel():
            scatter = torch.diag(squares.double()) if scatter is None else scatter
            scatter += times(z.T, z)
    if scatter is not None:  # The sample's principal directions are not those of the whole.
        squares, turn = (part.to(vectors.dtype).contiguous() for part in _strongest(scatter, len(scatter)))
        directions, sums = times(turn, directions), times(sums, turn.T)
    return Moments(directions, squares, sums, counts, length_squares.item() / int(counts.sum()))
