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
        codewords = unit(codebook.to(x))
        cells_x = (x @ codewords.T).argmax(-1)
        cells_y = (y @ codewords.T).argmax(-1)
        values = values * (cells_x[..., :, None] == cells_y[..., None, :])
    return values.mean((-2, -1))


def match_kernel(
    a: Tensor, b: Tensor, kernel: str = "gaussian", gamma: float = 2.0, codebook: Tensor | None = None
) -> Tensor:
    """Measure the similarity of two feature maps, over all pairs of their local descriptors.

    Args:
        a: Feature maps, (..., C, H, W). Each local descriptor is scaled to unit length.
        b: Feature maps with the same C. Their H and W may differ from those of `a`.
        kernel: "linear" is `⟨x, y⟩`, and "gaussian" is `exp(-γ‖x - y‖²)`. "quantized" is the
            Gaussian where x and y have the same nearest row of `codebook`, and 0 elsewhere.
        gamma: The Gaussian's γ.
        codebook: For "quantized", a tensor (codewords, C).

    Returns:
        The kernel's mean over all pairs. Its shape is that of the maps' leading axes, broadcast.

    Raises:
        KSPDError: If the maps' channels differ, or "quantized" has no codebook.

    Example:
        >>> kr.match_kernel(torch.rand(64, 7, 7), torch.rand(5, 64, 7, 7)).shape
        torch.Size([5])
    """
    return _mean_kernel(*as_sets(a, b), kernel, gamma, codebook)


def mmd(a: Tensor, b: Tensor, kernel: str = "gaussian", gamma: float = 2.0, codebook: Tensor | None = None) -> Tensor:
    """Measure the distance between two feature maps, as their maximum mean discrepancy.

    The arguments are those of `match_kernel`.

    Returns:
        `sqrt(k(a, a) + k(b, b) - 2 k(a, b))`, where k is `match_kernel`. It is differentiable.

    Raises:
        KSPDError: As `match_kernel` does.

    Example:
        >>> a = torch.rand(64, 7, 7)
        >>> round(kr.mmd(a, a).item(), 3)
        0.0
    """
    x, y = as_sets(a, b)
    xx = _mean_kernel(x, x, kernel, gamma, codebook)
    yy = _mean_kernel(y, y, kernel, gamma, codebook)
    xy = _mean_kernel(x, y, kernel, gamma, codebook)
    return (xx + yy - 2 * xy).clamp_min(1e-12).sqrt()
