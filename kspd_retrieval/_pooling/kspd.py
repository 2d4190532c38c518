"""Kernel-matrix pooling (Engin, Wang, Zhou and Liu, "DeepKSPD", ECCV 2018)."""

import math

import torch
from torch import Tensor, nn

from .._errors import require_between, require_choice, require_count
from .._linalg import gaussian_gram, gram
from .bounded import bounded
from .spd import SPDPool


class KSPDPool(SPDPool):
    """(B, C, H, W) to (B, d(d+1)/2). With no options, the paper's block up to its batch norm.

    Each of the d channels is a vector `x_i` over the H·W positions, scaled to unit length. Then

        K_ij = exp(-θ‖x_i - x_j‖²)        H = K^α        output = upper triangle of H / ‖H‖

    Args:
        in_channels: C.
        reduce_to: A wider map first goes through a learned 1x1 convolution to d channels. 0 keeps all C.
        softness: From 0, where each channel is scaled by its own length, to 1, where all are scaled by
            their root mean square length and a weak channel stays weak.
        kernel: "gaussian", "polynomial" for `(1 + θ⟨x_i, x_j⟩)^degree`, or "linear" for `⟨x_i, x_j⟩`.
        theta: Where the learned θ starts. It stays within [0.001, 20].
        degree: Of the polynomial kernel.
        function: "power" or "log".
        alpha: Where the learned α starts. It stays within [0.01, 1].
        eps, solver: See `matrix_power`.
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
        low, high = self.THETA_RANGE
        return None if self.log_theta is None else bounded(self.log_theta, math.log(low), math.log(high)).exp()

    def matrix(self, rows: Tensor) -> Tensor:
        theta = self.theta
        if theta is None:
            return gram(rows)
        if self.kernel == "gaussian":
            return gaussian_gram(rows, theta)
        return (1 + theta * gram(rows)) ** self.degree
