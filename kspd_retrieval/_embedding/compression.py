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


def _completed(fitted: Tensor, directions: Tensor, dim: int, weight: float) -> Tensor:
    """Fill up to `dim` rows with a random projection of whatever `directions` miss.

    So a few images give a sound compression too, which still tells apart the images that come later.
    """
    random = torch.randn(dim - len(fitted), fitted.shape[1], generator=torch.Generator().manual_seed(0))
    return torch.cat([fitted, (random - (random @ directions.T) @ directions) * (weight / dim**0.5)])


def by_variance(x: Tensor, dim: int) -> Tensor:
    """(dim, d), without labels: the principal directions, the strongest of them damped a little."""
    directions, variances = principal_directions(x, dim)
    return _completed(directions * (1 + variances / (2 * variances.mean()))[:, None] ** -0.25, directions, dim, 1)


def ridge(x: Tensor, targets: Tensor, classes: int, within: Tensor | None = None) -> Tensor:
    """(classes, d): least squares from (n, d) to one-hot targets, under the mean eigenvalue of `xᵀx` as the penalty.

    With `within`, (k, d), the solution must be a mixture of those rows, and the result is that mixture: (classes, k).
    """
    penalty, one_hot = x.square().sum().item() / x.shape[1] + 1e-12, torch.nn.functional.one_hot(targets, classes)
    if within is not None:
        z, rows = _times(x, within.T).double(), within.double()
        inverse = torch.linalg.pinv(z.T @ z + penalty * rows @ rows.T, rtol=1e-10, hermitian=True)
        return (one_hot.T.double() @ z @ inverse).to(x.dtype)
    through_gram = len(x) < x.shape[1]
    system = (_times(x, x.T) if through_gram else _times(x.T, x)).double()
    system.diagonal().add_(penalty)
    solved = torch.linalg.solve(system, one_hot.double() if through_gram else (x.T @ one_hot.to(x)).double()).T.to(x)
    return _times(solved.contiguous(), x) if through_gram else solved


def by_classes(x: Tensor, targets: Tensor, dim: int, whitening: float, emphasis: float) -> Tensor:
    """(dim, d), with labels: the directions that separate these classes, and those that may serve new ones.

    The first are a ridge regression's, with `emphasis` times the others' spread. Much of what they read lies in
    directions too weak to be among the principal ones.

    For the others, a direction with the variance λ within classes is scaled by `(1 + whitening · λ / mean λ)^(-1/2)`,
    and the strongest that remain are kept. Pose, light and background vary alike in every class.
    """
    _, classes, counts = targets.unique(return_inverse=True, return_counts=True)
    separating = ridge(x, classes, len(counts))
    separating = principal_directions(_times(x, separating.T), dim // 2)[0] @ separating
    room = dim - len(separating)

    directions, _ = principal_directions(x, 2 * dim)
    z = _times(x, directions.T) if len(directions) else x[:, :0]
    within = z - (z.new_zeros(len(counts), z.shape[1]).index_add_(0, classes, z) / counts[:, None])[classes]
    variances, axes = torch.linalg.eigh((within.T @ within).double())
    damping = (axes * (1 + whitening * variances.clamp_min(0) / (variances.mean() + 1e-12)).rsqrt()).T.to(z.dtype)
    if len(damping) > room:
        damping = principal_directions(z @ damping.T, room)[0] @ damping
    scale = emphasis * (z @ damping.T).norm() / (x @ separating.T).norm().clamp_min(1e-12)
    # What the images do not span is never damped, so at full weight its noise would drown the rest.
    return _completed(torch.cat([separating * scale, damping @ directions]), directions, dim, 0.4)
