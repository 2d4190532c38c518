"""Covariance pooling: DeepCOV (Engin et al. 2018), and with α = 1/2 MPN-COV (Li et al. 2017)."""

from torch import Tensor

from .._linalg import gram
from .spd import SPDPool


class CovariancePool(SPDPool):
    """The KSPD block with `K_ij = ⟨x_i - mean(x_i), x_j - mean(x_j)⟩`, the covariance between channels.

    The options are those of `KSPDPool`. At the default `softness` of 1 all channels share one scale, which
    is the plain covariance.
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
