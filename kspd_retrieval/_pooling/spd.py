"""The part of the block that `kspd` and `cov` share: from a matrix between channels to a vector."""

import torch
from torch import Tensor, nn

from .._errors import require_between, require_choice
from .._linalg import SOLVERS, matrix_log, matrix_power
from .base import Pool
from .bounded import bounded
from .triangle import Triangle, triangle_size
from .vectors import inverse_sqrt


class SPDPool(Pool):
    """`triangle(H / ‖H‖)` with `H = f(K)`. A subclass defines `matrix`, which gives K."""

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
        self.softness, self.eps, self.solver = softness, eps, solver
        self.raw_alpha = nn.Parameter(torch.tensor(float(alpha))) if function == "power" else None
        self.triangle = Triangle(self.channels)

    @property
    def alpha(self) -> Tensor | None:
        """The learned power; None under the logarithm."""
        return None if self.raw_alpha is None else bounded(self.raw_alpha, *self.ALPHA_RANGE)

    def matrix(self, rows: Tensor) -> Tensor:
        """(B, d, n) to (B, d, d)."""
        raise NotImplementedError

    def aggregate(self, x: Tensor) -> Tensor:
        rows = x.flatten(2).contiguous()
        energy = torch.linalg.vector_norm(rows, dim=2, keepdim=True).square()
        K = self.matrix(rows * inverse_sqrt(energy.lerp(energy.mean(1, keepdim=True), self.softness)))
        alpha = self.alpha
        if alpha is None:
            return self.triangle(matrix_log(K, self.eps, self.solver))
        return self.triangle(matrix_power(K, alpha, self.eps, self.solver))

    def normalize(self, pooled: Tensor) -> Tensor:
        # ‖H‖², from the triangle: half the values to pass over, in both directions.
        squares = pooled.square() * (2 - self.triangle.diagonal.to(pooled.dtype))
        return pooled * inverse_sqrt(squares.sum(1, keepdim=True))
