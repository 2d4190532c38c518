"""Fits the neck's linear layer in closed form, with labels or without.

The layer is a matrix (dim, d), whose rows project a centred sketch of d values to the embedding.
To damp a direction is to scale it down, so that it counts for less in a similarity.
"""

import torch
from torch import Tensor

from .._pooling import unit
from .classifier import ridge
from .moments import Moments, principal_directions

WHITENING = 4.0  # The default; see `damping_of`.
# The fraction of the rows after the ridge regression's that is taken from windows.
_WINDOWS_SHARE = 0.6
# These two kinds of row reach outside the span of the images, where nothing is damped. At full
# weight, their noise would drown the other rows.
_WINDOWS_WEIGHT = 0.7
_RANDOM_WEIGHT = 0.4
# The variance within classes is a difference of two sums. Below this fraction of the total
# variance, it may be only their rounding error.
_LEAST_WITHIN = 1e-3
# More neighbours, or stronger whitening, gain a little on large classes, but lose on classes of
# two or three images.
_NEIGHBOURS = 5
_NEIGHBOUR_WHITENING = 2.0
_ROUNDS = 2


def _with_random_rows(fitted: Tensor, directions: Tensor, dim: int, weight: float) -> Tensor:
    """Extend `fitted` to `dim` rows, with random rows that are orthogonal to `directions`.

    A few images span too few directions to fill the layer. The random rows let it tell apart the
    images that come later too.
    """
    generator = torch.Generator().manual_seed(0)
    random = torch.randn(dim - len(fitted), fitted.shape[1], generator=generator).to(fitted)
    orthogonal = random - (random @ directions.T) @ directions
    return torch.cat([fitted, orthogonal * (weight / dim**0.5)])


def damping_of(scatter: Tensor, whitening: float, least_mean: Tensor | float = 1e-20) -> Tensor:
    """Return the symmetric matrix, in fp64, that damps the directions in which `scatter` is large.

    It scales an eigenvector with the eigenvalue λ by `(1 + whitening · λ / mean λ)^(-1/2)`.
    `least_mean` is a floor on the mean of λ.
    """
    variances, axes = torch.linalg.eigh(scatter.double())
    mean_variance = variances.mean().clamp_min(least_mean)
    scales = (1 + whitening * variances.clamp_min(0) / mean_variance).rsqrt()
    return (axes * scales) @ axes.T


def _mutual_neighbours(x: Tensor) -> tuple[Tensor, Tensor]:
    """Find the pairs of rows that are among each other's nearest by cosine.

    Returns:
        The index of each pair's first row, and the index of its second row.
    """
    cosines = (unit(x) @ unit(x).T).fill_diagonal_(-2)  # A row is not its own neighbour.
    nearest = cosines.topk(min(_NEIGHBOURS, len(x) - 1)).indices
    is_neighbour = torch.zeros_like(cosines, dtype=torch.bool).scatter_(1, nearest, True)
    first, second = (is_neighbour & is_neighbour.T).triu().nonzero(as_tuple=True)
    return first, second


def by_neighbours(x: Tensor, dim: int) -> Tensor:
    """Fit the layer (dim, d) to the unlabelled vectors `x`, (n, d).

    It keeps the principal directions, and damps those in which neighbouring images differ. Mutual
    neighbours mostly show the same kind of thing, so they differ in pose, light or background.
    They therefore take the place of the classes in `by_classes`. The damping improves the
    neighbours, so a second round repeats it.
    """
    directions, variances = principal_directions(x, dim)
    if not len(directions):
        return _with_random_rows(directions, directions, dim, 1)
    coordinates = x @ directions.T
    # The first round finds its neighbours under a mild whitening.
    damping = torch.diag((1 + variances / (2 * variances.mean())) ** -0.25)
    for _ in range(_ROUNDS):
        first, second = _mutual_neighbours(coordinates @ damping)
        differences = coordinates[first] - coordinates[second]
        # The neighbours may all be exact copies, and then the differences are only rounding.
        least_mean = _LEAST_WITHIN * len(first) * variances.mean().item() + 1e-20
        scatter = differences.T @ differences
        damping = damping_of(scatter, _NEIGHBOUR_WHITENING, least_mean).to(x.dtype)
    return _with_random_rows(damping @ directions, directions, dim, 1)


def _within_class_damping(moments: Moments, size: int, whitening: float) -> Tensor:
    """Return the damping (size, size) of what varies within classes, in principal coordinates."""
    squares = moments.squares[:size].double()
    between = moments.sums[:, :size].double() / moments.counts.clamp_min(1).sqrt()[:, None]
    within = torch.diag(squares) - between.T @ between
    return damping_of(within, whitening, _LEAST_WITHIN * squares.mean()).to(moments.squares.dtype)


def _rows_from_windows(windows: Tensor, directions: Tensor, damping: Tensor, kept: Tensor, count: int) -> Tensor:
    """Return up to `count` rows for what varies most among the windows and is not in `kept`."""
    # Adding `change` damps a vector within the span of `directions`, and removes what is already
    # kept. Whatever lies outside that span stays as it is.
    identity = torch.eye(len(directions)).to(directions)
    change = damping - damping @ kept.T @ kept - identity
    centred = windows - windows.mean(0)
    remainder = centred + centred @ directions.T @ change @ directions
    found, _ = principal_directions(remainder, count)
    return found + found @ directions.T @ change.T @ directions


def by_classes(moments: Moments, dim: int, whitening: float, emphasis: float, windows: Tensor | None = None) -> Tensor:
    """Fit the layer (dim, d) to labelled vectors.

    The first rows separate these classes. They come from a ridge regression, which relies on many
    directions that are too weak to be among the principal ones.

    The next rows also serve new classes. They are the strongest directions that remain after what
    varies within classes is damped. Pose, light and background vary alike in every class.

    Args:
        whitening: How strongly the variation within classes is damped; see `damping_of`.
        emphasis: The spread of the vectors along the first rows, relative to the next rows.
        windows: The sketches (n, d) of parts of the images, from which further rows are taken.
            The weak principal directions of a few images are accidents of those images, whereas
            new objects are made of much the same parts.
    """
    # The rows of `diag(spread)` have the same second moments as the vectors, and replace them here.
    spread = moments.squares.sqrt()
    regression = ridge(moments)
    class_mixtures, _ = principal_directions((regression * spread).T, dim // 2)
    separating = class_mixtures @ regression
    rows_left = dim - len(separating)

    directions = moments.directions[: 2 * dim]
    damping = _within_class_damping(moments, len(directions), whitening)
    damped = spread[: len(directions), None] * damping
    most_kept = rows_left
    if windows is not None:
        most_kept -= int(_WINDOWS_SHARE * rows_left)
    if len(directions) > most_kept:
        kept, _ = principal_directions(damped, most_kept)
    else:
        kept = torch.eye(len(directions)).to(directions)

    kept_spread = (damped @ kept.T).norm()
    separating_spread = (separating * spread).norm().clamp_min(1e-12)
    scale = emphasis * kept_spread / separating_spread
    rows = [scale * separating @ moments.directions, kept @ damping @ directions]
    if windows is not None:
        window_rows = _rows_from_windows(windows, directions, damping, kept, rows_left - len(kept))
        rows.append(_WINDOWS_WEIGHT * window_rows)
    return _with_random_rows(torch.cat(rows), directions, dim, _RANDOM_WEIGHT)
