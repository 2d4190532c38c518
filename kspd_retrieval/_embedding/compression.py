"""Linear maps from a centred descriptor to a short embedding, fitted in closed form."""

import torch
from torch import Tensor

from .classifier import ridge
from .moments import Moments, principal_directions

_WINDOWS_SHARE = 0.6
# What the images do not span is never damped, so at full weight its noise would drown the rest.
_WINDOWS_WEIGHT, _RANDOM_WEIGHT = 0.7, 0.4
# The variance within classes is a difference of two sums. Below this share of the whole, it may be their rounding.
_LEAST_WITHIN = 1e-3


def _completed(fitted: Tensor, directions: Tensor, dim: int, weight: float) -> Tensor:
    """Fill up to `dim` rows with a random projection of whatever `directions` miss.

    So a few images give a sound compression too, which still tells apart the images that come later.
    """
    random = torch.randn(dim - len(fitted), fitted.shape[1], generator=torch.Generator().manual_seed(0)).to(fitted)
    return torch.cat([fitted, (random - (random @ directions.T) @ directions) * (weight / dim**0.5)])


def by_variance(x: Tensor, dim: int) -> Tensor:
    """(dim, d), without labels: the principal directions, the strongest of them damped a little."""
    directions, variances = principal_directions(x, dim)
    return _completed(directions * (1 + variances / (2 * variances.mean()))[:, None] ** -0.25, directions, dim, 1)


def _damping(moments: Moments, size: int, whitening: float) -> Tensor:
    """Symmetric, within the first `size` principal directions.

    It scales a direction that has the variance λ within classes by `(1 + whitening · λ / mean λ)^(-1/2)`.
    """
    squares = moments.squares[:size].double()
    between = moments.sums[:, :size].double() / moments.counts.clamp_min(1).sqrt()[:, None]
    variances, axes = torch.linalg.eigh(torch.diag(squares) - between.T @ between)
    mean = torch.maximum(variances.mean(), _LEAST_WITHIN * squares.mean())
    scales = (1 + whitening * variances.clamp_min(0) / mean).rsqrt()
    return ((axes * scales) @ axes.T).to(moments.squares.dtype)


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
