"""The earth mover's distance between two sets."""

import math

import torch
from torch import Tensor

from .._errors import require_between
from .sets import as_sets, cosines

_SINKHORN_ROUNDS = 50


def _exact_plan(cost: Tensor) -> Tensor:
    import ot

    # Empty weights are uniform ones.
    matrices = cost.detach().reshape(-1, *cost.shape[-2:]).cpu().double().contiguous().numpy()
    plans = [torch.from_numpy(ot.emd([], [], matrix, numItermax=10**7)) for matrix in matrices]
    return torch.stack(plans).to(cost).view(cost.shape)


def _sinkhorn_plan(cost: Tensor, blur: float) -> Tensor:
    """Unrolled, so that autograd gives the true gradient of the cost that it returns."""
    n, m = cost.shape[-2:]
    # Costs are at most 2 and blur at least 0.03, so the smallest entry stays well inside fp32.
    gibbs = ((cost.detach().amin((-2, -1), keepdim=True) - cost) / blur).exp()
    v = torch.ones_like(cost[..., :1, :])
    for _ in range(_SINKHORN_ROUNDS):
        u = 1 / (n * (gibbs @ v.mT))
        v = 1 / (m * (u.mT @ gibbs))
    return u * gibbs * v


def emd(a: Tensor, b: Tensor, blur: float = 0.0) -> Tensor:
    """Measure the earth mover's distance between two feature maps.

    Args:
        a: Feature maps, (..., C, H, W).
        b: Feature maps with the same C.
        blur: 0 solves the transport exactly, on the CPU. A value of 0.03 or more uses Sinkhorn's
            approximation, which runs on the maps' device. A larger value is less exact.

    Returns:
        The mean cosine distance between the positions of `a` and `b`, when they are paired as well as
        possible. It is differentiable. Its shape is that of the leading axes, broadcast.

    Raises:
        KSPDError: If the maps' channels differ, or `blur` is neither 0 nor at least 0.03.

    Example:
        >>> a = torch.rand(64, 7, 7)
        >>> bool(kr.emd(a, a.flip(2)) < 1e-5)  # Where a descriptor lies does not matter.
        True
    """
    if blur:
        require_between("blur, if not 0,", blur, 0.03, math.inf)
    cost = 1 - cosines(*as_sets(a, b))
    plan = _sinkhorn_plan(cost, blur) if blur else _exact_plan(cost)
    return (plan * cost).sum((-2, -1))
