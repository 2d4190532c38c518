"""A linear classifier from the moments of labelled vectors, in closed form."""

import torch
from torch import Tensor

from .._pooling import unit
from .moments import Moments

# Times the descriptors' mean square length. Within a point or so of the best for first- and second-order pools alike.
RIDGE_PENALTY = 0.3
# Ridge regression aims at 1 for the right class and 0 for the others. As logits, this margin is fairly sure.
_MARGIN = 8.0
_COSINE_SCALE = 20.0  # Enough for a cosine of 0.7 to outweigh 100,000 classes at 0.
_EVEN_SIZES = 10  # The largest class, in times the smallest.


def _penalty(moments: Moments) -> float:
    return RIDGE_PENALTY * moments.mean_square + 1e-12


def ridge(moments: Moments) -> Tensor:
    """(classes, k): penalised least squares from the principal coordinates to one-hot targets."""
    return moments.sums / (moments.squares + _penalty(moments))


def ridge_within(moments: Moments, rows: Tensor) -> Tensor:
    """(classes, m): the same regression, as the best mixture of `rows`, (m, d)."""
    inside = (rows @ moments.directions.T).double()
    system = (inside * moments.squares) @ inside.T + _penalty(moments) * (rows.double() @ rows.double().T)
    solution = inside.T @ torch.linalg.pinv(system, rtol=1e-10, hermitian=True)
    return moments.sums @ solution.to(rows.dtype)


def linear_classifier(moments: Moments, rows: Tensor | None = None, length: float = 1.0) -> Tensor:
    """The weights that give logits for the vectors, or for their projections on `rows`.

    Ridge regression suits a few classes of similar sizes. It needs about two dimensions for each class, and it
    neglects the small classes of a long tail. There a logit is instead the cosine with the class's mean.

    Args:
        length: The projections' mean length. The classifier gets them at unit length.
    """
    dim, counts = len(moments.directions if rows is None else rows), moments.counts[moments.counts > 0]
    if len(counts) <= dim // 2 and counts.max() <= _EVEN_SIZES * counts.min():
        weights = ridge(moments) @ moments.directions if rows is None else ridge_within(moments, rows)
        return weights * (length * _MARGIN)
    basis = moments.directions if rows is None else moments.directions @ rows.T
    return _COSINE_SCALE * unit(moments.sums @ basis)
