"""Linear maps from a centred descriptor to a short embedding, fitted in closed form."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .._linalg import product

# Times the descriptors' mean square length. Within a point or so of the best for first- and second-order pools alike.
_RIDGE_PENALTY = 0.3
_WINDOWS_SHARE = 0.6
# What the images do not span is never damped, so at full weight its noise would drown the rest.
_WINDOWS_WEIGHT, _RANDOM_WEIGHT = 0.7, 0.4


def _times(a: Tensor, b: Tensor) -> Tensor:
    return product(a[None], b[None])[0]


def _scatter(x: Tensor) -> Tensor:
    """The smaller of `x xᵀ` and `xᵀ x`, so that one side may be in the hundreds of thousands."""
    return (_times(x, x.T) if len(x) < x.shape[1] else _times(x.T, x)).double()


def principal_directions(x: Tensor, most: int, scatter: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Up to `most` orthonormal directions (k, d) of the rows of (n, d), and the mean square along each."""
    values, vectors = torch.linalg.eigh(_scatter(x) if scatter is None else scatter)
    k = min(most, int((values > max(values[-1].item() * 1e-6, 1e-12)).sum()))
    values, vectors = values.flip(0)[:k].to(x.dtype), vectors.flip(1)[:, :k].T.to(x.dtype).contiguous()
    if not k:
        return x[:0], values
    return _times(vectors / values.sqrt()[:, None], x) if len(x) < x.shape[1] else vectors, values / len(x)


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


def _penalty(x: Tensor) -> float:
    return _RIDGE_PENALTY * x.square().sum().item() / len(x) + 1e-12


def ridge(x: Tensor, targets: Tensor, classes: int, scatter: Tensor | None = None) -> Tensor:
    """(classes, d): penalised least squares from (n, d) to one-hot targets."""
    system, wanted = _scatter(x) if scatter is None else scatter.clone(), one_hot(targets, classes)
    system.diagonal().add_(_penalty(x))
    if len(x) < x.shape[1]:
        return _times(torch.linalg.solve(system, wanted.double()).T.to(x).contiguous(), x)
    return torch.linalg.solve(system, (x.T @ wanted.to(x)).double()).T.to(x)


def ridge_within(x: Tensor, targets: Tensor, classes: int, rows: Tensor) -> Tensor:
    """(classes, k): the same regression, as the best mixture of `rows`, (k, d)."""
    z = _times(x, rows.T).double()
    inverse = torch.linalg.pinv(z.T @ z + _penalty(x) * rows.double() @ rows.double().T, rtol=1e-10, hermitian=True)
    return (one_hot(targets, classes).T.double() @ z @ inverse).to(x.dtype)


def _damping(z: Tensor, classes: Tensor, whitening: float) -> Tensor:
    """Symmetric: it scales a direction with the variance λ within classes by `(1 + whitening · λ / mean λ)^(-1/2)`."""
    counts = classes.bincount()
    within = z - (z.new_zeros(len(counts), z.shape[1]).index_add_(0, classes, z) / counts[:, None])[classes]
    variances, axes = torch.linalg.eigh((within.T @ within).double())
    scales = (1 + whitening * variances.clamp_min(0) / (variances.mean() + 1e-12)).rsqrt()
    return ((axes * scales) @ axes.T).to(z.dtype)


def by_classes(
    x: Tensor, targets: Tensor, dim: int, whitening: float, emphasis: float, windows: Tensor | None = None
) -> Tensor:
    """(dim, d), with labels: the directions that separate these classes, and those that may serve new ones.

    The first are a ridge regression's, with `emphasis` times the others' spread. Much of what they read lies in
    directions too weak to be among the principal ones.

    The others are the strongest that remain once what varies within classes is damped. Pose, light and background
    vary alike in every class.

    Args:
        windows: The descriptors of parts of the images. The weak principal directions of a few images are
            accidents of those images, but new objects are made of much the same parts.
    """
    names, classes = targets.unique(return_inverse=True)
    separating = ridge(x, classes, len(names), scatter := _scatter(x))
    separating = principal_directions(_times(x, separating.T), dim // 2)[0] @ separating
    room = dim - len(separating)

    directions, _ = principal_directions(x, 2 * dim, scatter)
    z = x @ directions.T
    damping = _damping(z, classes, whitening)
    kept, most = torch.eye(len(directions)), room - (0 if windows is None else int(_WINDOWS_SHARE * room))
    if len(kept) > most:
        kept = principal_directions(z @ damping, most)[0]
    scale = emphasis * (z @ damping @ kept.T).norm() / (x @ separating.T).norm().clamp_min(1e-12)
    rows = [separating * scale, kept @ damping @ directions]

    if windows is not None:
        # Within the directions it damps, and drops what is already kept. It leaves all else as it is.
        change = damping - damping @ kept.T @ kept - torch.eye(len(damping))
        windows = windows - windows.mean(0)
        found, _ = principal_directions(windows + windows @ directions.T @ change @ directions, room - len(kept))
        rows.append(_WINDOWS_WEIGHT * (found + found @ directions.T @ change.T @ directions))
    return _completed(torch.cat(rows), directions, dim, _RANDOM_WEIGHT)
