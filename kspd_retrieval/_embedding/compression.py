"""Linear maps from a centred descriptor to a short embedding, fitted in closed form."""

import torch
from torch import Tensor

from .._pooling import unit
from .classifier import ridge
from .moments import Moments, principal_directions

_WINDOWS_SHARE = 0.6
# What the images do not span is never damped, so at full weight its noise would drown the rest.
_WINDOWS_WEIGHT, _RANDOM_WEIGHT = 0.7, 0.4
# The variance within classes is a difference of two sums. Below this share of the whole, it may be their rounding.
_LEAST_WITHIN = 1e-3
# More neighbours, or stronger whitening, gain a little on large classes and lose on classes of two or three images.
_NEIGHBOURS, _NEIGHBOUR_WHITENING, _ROUNDS = 5, 2.0, 2


def _completed(fitted: Tensor, directions: Tensor, dim: int, weight: float) -> Tensor:
    """Fill up to `dim` rows with a random projection of whatever `directions` miss.

    So a few images give a sound compression too, which still tells apart the images that come later.
    """
    random = torch.randn(dim - len(fitted), fitted.shape[1], generator=torch.Generator().manual_seed(0)).to(fitted)
    return torch.cat([fitted, (random - (random @ directions.T) @ directions) * (weight / dim**0.5)])


def damping_of(scatter: Tensor, whitening: float, least_mean: Tensor | float = 1e-20) -> Tensor:
    """Symmetric. It scales a direction with the variance λ in `scatter` by `(1 + whitening · λ / mean λ)^(-1/2)`."""
    variances, axes = torch.linalg.eigh(scatter.double())
    scales = (1 + whitening * variances.clamp_min(0) / variances.mean().clamp_min(least_mean)).rsqrt()
    return (axes * scales) @ axes.T


def _mutual_neighbours(x: Tensor) -> tuple[Tensor, Tensor]:
    """The pairs of rows in which each is among the other's nearest by cosine, as two lists of positions."""
    cosines = (unit(x) @ unit(x).T).fill_diagonal_(-2)
    nearest = cosines.topk(min(_NEIGHBOURS, len(x) - 1)).indices
    chosen = torch.zeros_like(cosines, dtype=torch.bool).scatter_(1, nearest, True)
    first, second = (chosen & chosen.T).triu().nonzero(as_tuple=True)
    return first, second


def by_neighbours(x: Tensor, dim: int) -> Tensor:
    """(dim, d), without labels: the principal directions, less the ways in which neighbouring images differ.

    Mutual neighbours mostly show the same kind of thing. So what differs between them is pose, light or background,
    and is damped as `by_classes` damps what varies within classes. That gives better neighbours for a second round.
    """
    directions, variances = principal_directions(x, dim)
    if not len(directions):
        return _completed(directions, directions, dim, 1)
    coordinates = x @ directions.T
    damping = torch.diag((1 + variances / (2 * variances.mean())) ** -0.25)
    for _ in range(_ROUNDS):
        first, second = _mutual_neighbours(coordinates @ damping)
        differences = coordinates[first] - coordinates[second]
        least = _LEAST_WITHIN * len(first) * variances.mean().item() + 1e-20  # They may all be exact copies.
        damping = damping_of(differences.T @ differences, _NEIGHBOUR_WHITENING, least).to(x.dtype)
    return _completed(damping @ directions, directions, dim, 1)


def _damping(moments: Moments, size: int, whitening: float) -> Tensor:
    """Of what varies within classes, in the first `size` principal directions."""
    squares = moments.squares[:size].double()
    between = moments.sums[:, :size].double() / moments.counts.clamp_min(1).sqrt()[:, None]
    within = torch.diag(squares) - between.T @ between
    return damping_of(within, whitening, _LEAST_WITHIN * squares.mean()).to(moments.squares.dtype)


def by_classes(moments: Moments, dim: int, whitening: float, emphasis: float, windows: Tensor | None = None) -> Tensor:
    """(dim, d), with labels: the directions that separate these classes, and those that may serve new ones.

    The first are a ridge regression's, with `emphasis` times the others' spread. Much of what they read lies in
    directions too weak to be among the principal ones.

    The others are the strongest that remain once what varies within classes is damped. Pose, light and background
    vary alike in every class.

    Args:
        windows: The descriptors of parts of the images. The weak principal directions of a few images are
            accidents of those images, but new objects are made of much the same parts.
    """
    # The rows of `diag(spread)` have the second moments of the vectors, and stand in for them from here on.
    spread = moments.squares.sqrt()
    regression = ridge(moments)
    separating = principal_directions((regression * spread).T, dim // 2)[0] @ regression
    room = dim - len(separating)

    directions = moments.directions[: 2 * dim]
    identity = torch.eye(len(directions)).to(directions)
    damping = _damping(moments, len(directions), whitening)
    damped = spread[: len(directions), None] * damping
    most = room if windows is None else room - int(_WINDOWS_SHARE * room)
    kept = principal_directions(damped, most)[0] if len(directions) > most else identity
    scale = emphasis * (damped @ kept.T).norm() / (separating * spread).norm().clamp_min(1e-12)
    rows = [scale * separating @ moments.directions, kept @ damping @ directions]

    if windows is not None:
        # Within the directions it damps, and drops what is already kept. It leaves all else as it is.
        change = damping - damping @ kept.T @ kept - identity
        windows = windows - windows.mean(0)
        found, _ = principal_directions(windows + windows @ directions.T @ change @ directions, room - len(kept))
        rows.append(_WINDOWS_WEIGHT * (found + found @ directions.T @ change.T @ directions))
    return _completed(torch.cat(rows), directions, dim, _RANDOM_WEIGHT)
