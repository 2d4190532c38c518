"""Defines the base of the pools `kspd` and `cov`, which pool a matrix between channels."""

import torch
from torch import Tensor, nn

from .._errors import require_between, require_choice
from .._linalg import SOLVERS, matrix_log, matrix_power
from .base import Pool
from .bounded import bounded
from .triangle import Triangle, triangle_size
from .vectors import inverse_sqrt


class SPDPool(Pool):
    """Pools a symmetric positive definite (SPD) matrix K between the channels.

        H = K^α or log K        output = upper triangle of H / ‖H‖

    A subclass defines `matrix`, which computes K. `KSPDPool` explains the arguments.
    """

    ALPHA_RANGE = (0.01, 1.0)

    def __init__(
        self,
        in_channels: int,
        reduce_to: int,
        softness: float,
        function: str,
        alpha: float,
        eps: float,
        solver: str,
    ) -> None:
        super().__init__(in_channels, reduce_to)
        require_choice("matrix function", function, ("power", "log"))
        require_choice("solver", solver, SOLVERS)
        require_between("alpha", alpha, *self.ALPHA_RANGE)
        require_between("eps", eps, 1e-6, 1)
        require_between("softness", softness, 0, 1)
        self.set_size(triangle_size(self.channels))
        self.softness = softness
        self.eps = eps
        self.solver = solver
        self.raw_alpha = nn.Parameter(torch.tensor(float(alpha))) if function == "power" else None
        self.triangle = Triangle(self.channels)

    @property
    def alpha(self) -> Tensor | None:
        """The learned power α, or None if the matrix function is the logarithm."""
        if self.raw_alpha is None:
            return None
        return bounded(self.raw_alpha, *self.ALPHA_RANGE)

    def matrix(self, rows: Tensor) -> Tensor:
        """Compute K, (B, d, d), from the scaled channels, each a row of n positions: (B, d, n)."""
        raise NotImplementedError

    def aggregate(self, x: Tensor) -> Tensor:
        rows = x.flatten(2).contiguous()
        squared_lengths = torch.linalg.vector_norm(rows, dim=2, keepdim=True).square()
        # Softness moves each channel's squared length towards the mean of all channels.
        softened = squared_lengths.lerp(squared_lengths.mean(1, keepdim=True), self.softness)
        K = self.matrix(rows * inverse_sqrt(softened))
        alpha = self.alpha
        if alpha is None:
            return self.triangle(matrix_log(K, self.eps, self.solver))
        return self.triangle(matrix_power(K, alpha, self.eps, self.solver))

    def normalize(self, pooled: Tensor) -> Tensor:
        # ‖H‖² is summed over the triangle, where an entry off the diagonal counts twice. That is
        # half the work of summing over H, in both the forward and the backward pass.
        squares = pooled.square() * (2 - self.triangle.diagonal.to(pooled.dtype))
        return pooled * inverse_sqrt(squares.sum(1, keepdim=True))
