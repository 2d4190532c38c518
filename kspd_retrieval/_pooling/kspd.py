"""Kernel-matrix pooling (Engin, Wang, Zhou and Liu, "DeepKSPD", ECCV 2018)."""

import math

import torch
from torch import Tensor, nn

from .._errors import require_between, require_choice, require_count
from .._linalg import gaussian_gram, gram
from .bounded import bounded
from .spd import SPDPool


class KSPDPool(SPDPool):
    """KSPD pooling: a kernel matrix between the channels, under a learned matrix power.

    Each of the d channels is a vector `x_i` over the H·W positions, scaled to unit length. Then

        K_ij = exp(-θ‖x_i - x_j‖²)        P = K^α        output = upper triangle of P / ‖P‖

    So maps of the shape (B, C, H, W) become descriptors of the shape (B, d(d+1)/2). With no
    options, this is the layer of the DeepKSPD paper, apart from the division by ‖P‖.

    Args:
        in_channels: The number of channels C.
        reduce_to: A map with more channels than this first goes through a learned 1x1 convolution.
            0 keeps all channels, so that d = C.
        softness: With 0, each channel is divided by its own length. With 1, all are divided by their
            root mean square length, so that a weak channel stays weak.
        kernel: "gaussian", "polynomial" for `(1 + θ⟨x_i, x_j⟩)^degree`, or "linear" for `⟨x_i, x_j⟩`.
        theta: The initial value of the learned θ, which stays within [0.001, 20].
        degree: The degree of the polynomial kernel.
        function: "power", or "log" for the matrix logarithm.
        alpha: The initial value of the learned α, which stays within [0.01, 1].
        eps (float): The shift of the diagonal, as for `matrix_power`.
        solver (str): How the power is computed, as for `matrix_power`.

    Raises:
        KSPDError: If an option is out of its range, or the descriptor would be too large.

    Example:
        >>> kr.KSPDPool(512, reduce_to=128)(torch.rand(2, 512, 7, 7)).shape
        torch.Size([2, 8256])
    """

    pool_type = "kspd"
    THETA_RANGE = (1e-3, 20.0)

    def __init__(
        self,
        in_channels: int,
        *,
        reduce_to: int = 0,
        softness: float = 0.0,
        kernel: str = "gaussian",
        theta: float = 0.1,
        degree: int = 2,
        function: str = "power",
        alpha: float = 0.5,
        eps: float = 1e-3,
        solver: str = "auto",
    ) -> None:
        super().__init__(in_channels, reduce_to, softness, function, alpha, eps, solver)
        require_choice("kernel", kernel, ("gaussian", "polynomial", "linear"))
        require_between("theta", theta, *self.THETA_RANGE)
        require_count("degree", degree)
        self.kernel, self.degree = kernel, degree
        self.log_theta = None if kernel == "linear" else nn.Parameter(torch.tensor(math.log(theta)))

    @property
    def theta(self) -> Tensor | None:
        """The learned θ; None under the linear kernel."""
        if self.log_theta is None:
            return None
        low, high = self.THETA_RANGE
        return bounded(self.log_theta, math.log(low), math.log(high)).exp()

    def matrix(self, rows: Tensor) -> Tensor:
        theta = self.theta
        if theta is None:
            return gram(rows)
        if self.kernel == "gaussian":
            return gaussian_gram(rows, theta)
        return (1 + theta * gram(rows)) ** self.degree
