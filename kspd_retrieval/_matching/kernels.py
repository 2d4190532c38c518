"""Kernels between sets: the sum over all pairs of descriptors, and the distance that it induces."""

from torch import Tensor

from .._errors import KSPDError, require_choice
from .._pooling import unit
from .sets import as_sets, cosines


def _mean_kernel(x: Tensor, y: Tensor, kernel: str, gamma: float, codebook: Tensor | None) -> Tensor:
    require_choice("kernel", kernel, ("linear", "gaussian", "quantized"))
    values = cosines(x, y)
    if kernel != "linear":
        values = (2 * gamma * (values - 1)).exp()  # ‖x - y‖² = 2 - 2⟨x, y⟩ at unit length
    if kernel == "quantized":
        if codebook is None:
            raise KSPDError('The "quantized" kernel needs a codebook: a tensor (codewords, C).')
        cells_x, cells_y = ((points @ unit(codebook.to(points)).T).argmax(-1) for points in (x, y))
        values = values * (cells_x[..., :, None] == cells_y[..., None, :])
    return values.mean((-2, -1))


def match_kernel(
    a: Tensor, b: Tensor, kernel: str = "gaussian", gamma: float = 2.0, codebook: Tensor | None = None
) -> Tensor:
    """The sum of `k(x, y)` over all pairs of unit local descriptors, divided by the number of pairs.

    Args:
        a, b: Feature maps (..., C, H, W). The result has their leading axes, broadcast.
        kernel: "linear", "gaussian" for `exp(-γ‖x - y‖²)`, or "quantized", which is the Gaussian for
            pairs with the same nearest row of `codebook`, and 0 for the others.
    """
    return _mean_kernel(*as_sets(a, b), kernel, gamma, codebook)


def mmd(a: Tensor, b: Tensor, kernel: str = "gaussian", gamma: float = 2.0, codebook: Tensor | None = None) -> Tensor:
    """The maximum mean discrepancy: the distance between two sets' kernel means. It is differentiable.

    The arguments are those of `match_kernel`.
    """
    x, y = as_sets(a, b)
    xx, yy, xy = (_mean_kernel(p, q, kernel, gamma, codebook) for p, q in ((x, x), (y, y), (x, y)))
    return (xx + yy - 2 * xy).clamp_min(1e-12).sqrt()
