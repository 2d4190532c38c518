"""Covariance pooling: DeepCOV (Engin et al. 2018), and with α = 1/2 MPN-COV (Li et al. 2017)."""

from torch import Tensor

from .._linalg import gram
from .spd import SPDPool


class CovariancePool(SPDPool):
    """Computes a matrix power of the covariance between channels.

    This is `KSPDPool` with a covariance in place of the kernel. Each of the d channels is a vector
    `x_i` over the positions, scaled as `softness` says. Then

        K_ij = ⟨x_i - mean(x_i), x_j - mean(x_j)⟩        P = K^α

    The output is the upper triangle of `P / ‖P‖`, which has d(d+1)/2 values.

    Args:
        in_channels: The number of channels in the feature map.
        reduce_to: A wider map is first reduced to this many channels, by a learned 1x1
            convolution. 0 keeps all channels. d is the number that remain.
        softness: How the channels are scaled. At 0, each is divided by its own length. At 1, all
            are divided by their root mean square length, so K is the plain covariance up to scale.
        function: "power" for `P = K^α`, or "log" for the matrix logarithm `P = log K`.
        alpha: The initial value of α. It is learned, and stays within [0.01, 1].
        eps: This multiple of K's mean eigenvalue is added to its diagonal, to make it definite.
        solver: How P is computed: "auto", "eigh", "matmul" or "fused". See `matrix_power`.
    """

    pool_type = "cov"

    def __init__(
        self,
        in_channels: int,
        *,
        reduce_to: int = 512,
        softness: float = 1.0,
        function: str = "power",
        alpha: float = 0.5,
        eps: float = 1e-3,
        solver: str = "auto",
    ) -> None:
        super().__init__(in_channels, reduce_to, softness, function, alpha, eps, solver)

    def matrix(self, rows: Tensor) -> Tensor:
        return gram(rows - rows.mean(2, keepdim=True))
