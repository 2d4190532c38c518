"""Linear maps from a centred descriptor to a short embedding, fitted in closed form."""

import torch
from torch import Tensor

from .._linalg import product


def _times(a: Tensor, b: Tensor) -> Tensor:
    return product(a[None], b[None])[0]


def principal_directions(x: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Up to `most` orthonormal directions (k, d) of the rows of (n, d), and the mean square along each.

    With fewer rows than values it decomposes their Gram matrix, so d may be in the hundreds of thousands.
    """
    through_gram = len(x) < x.shape[1]
    values, vectors = torch.linalg.eigh((_times(x, x.T) if through_gram else _times(x.T, x)).double())
    k = min(most, int((values > max(values[-1].item() * 1e-6, 1e-12)).sum()))
    values, vectors = values.flip(0)[:k].to(x.dtype), vectors.flip(1)[:, :k].T.to(x.dtype).contiguous()
    if not k:
        return x[:0], values
    return _times(vectors / values.sqrt()[:, None], x) if through_gram else vectors, values / len(x)


def _completed(fitted: Tensor, directions: Tensor, dim: int) -> Tensor:
    """Fill up to `dim` rows with a random projection of whatever `directions` miss.

    So a few images give a sound compression too, which still tells apart the images that come later.
    """
    spare = dim - len(fitted)
    random = torch.randn(spare, fitted.shape[1], generator=torch.Generator().manual_seed(0)) / max(1, spare) ** 0.5
    return torch.cat([fitted, random - (random @ directions.T) @ directions])


def by_variance(x: Tensor, dim: int) -> Tensor:
    """(dim, d), without labels: the principal directions, the strongest of them damped a little."""
    directions, variances = principal_directions(x, min(dim, len(x) // 2))
    return _completed(directions * (1 + variances / (2 * variances.mean()))[:, None] ** -0.25, directions, dim)


def by_classes(x: Tensor, targets: Tensor, dim: int, whitening: float) -> Tensor:
    """(dim, d): damp the directions in which one class's images differ, and keep the strongest that remain.

    Pose, light and background vary alike in every class, so this carries over to classes that are new.
    A direction with the variance λ within classes is scaled by `(1 + whitening · λ / mean λ)^(-1/2)`.
    """
    directions, _ = principal_directions(x, min(2 * dim, len(x) // 2))
    z = _times(x, directions.T) if len(directions) else x[:, :0]
    _, classes, counts = targets.unique(return_inverse=True, return_counts=True)
    within = z - (z.new_zeros(len(counts), z.shape[1]).index_add_(0, classes, z) / counts[:, None])[classes]
    variances, axes = torch.linalg.eigh((within.T @ within).double())
    damping = (axes * (1 + whitening * variances.clamp_min(0) / (variances.mean() + 1e-12)).rsqrt()).T.to(z.dtype)
    if len(damping) > dim:
        damping = principal_directions(z @ damping.T, dim)[0] @ damping
    return _completed(damping @ directions, directions, dim)
