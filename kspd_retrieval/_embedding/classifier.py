"""Fits a linear classifier in closed form, from the moments of labelled vectors.

The vectors have d values, and `Moments` describes them along k principal directions.
"""

import torch
from torch import Tensor

from .._pooling import unit
from .moments import Moments

# The penalty is this multiple of the vectors' mean square length. It comes within about one point
# of the best accuracy, for both first-order and second-order pools.
RIDGE_PENALTY = 0.3
# Ridge regression predicts 1 for the right class and 0 for the others. Multiplied by this margin,
# its predictions are fairly confident logits.
_MARGIN = 8.0
# At this scale, a class with a cosine of 0.7 outweighs 100,000 classes with a cosine of 0.
_COSINE_SCALE = 20.0
# Classes count as balanced if the largest is at most this many times the smallest.
_MAX_IMBALANCE = 10


def _penalty(moments: Moments) -> float:
    return RIDGE_PENALTY * moments.mean_square + 1e-12


def ridge(moments: Moments) -> Tensor:
    """Solve the ridge regression from principal coordinates to one-hot targets: (classes, k)."""
    return moments.sums / (moments.squares + _penalty(moments))


def ridge_within(moments: Moments, rows: Tensor) -> Tensor:
    """Solve the same regression, for the vectors' projections on `rows`, (m, d).

    Returns:
        (classes, m): for each class, the best linear combination of the rows.
    """
    coordinates = (rows @ moments.directions.T).double()
    scatter = (coordinates * moments.squares) @ coordinates.T
    system = scatter + _penalty(moments) * (rows.double() @ rows.double().T)
    solution = coordinates.T @ torch.linalg.pinv(system, rtol=1e-10, hermitian=True)
    return moments.sums @ solution.to(rows.dtype)


def linear_classifier(moments: Moments, rows: Tensor | None = None, length: float = 1.0) -> Tensor:
    """Return the weights of a classifier: (classes, d), or (classes, m) if `rows` is given.

    Ridge regression is used for a few classes of similar sizes. It needs about two dimensions for
    each class, and it neglects the small classes of a long tail. In those cases a class's logit is
    instead the scaled cosine with the mean of that class.

    Args:
        rows: A projection (m, d) that is applied to the vectors before the classifier.
        length: The mean length of the projected vectors. The weights make up for it, because the
            classifier receives those vectors at unit length.
    """
    dim = len(moments.directions) if rows is None else len(rows)
    class_sizes = moments.counts[moments.counts > 0]
    if len(class_sizes) <= dim // 2 and class_sizes.max() <= _MAX_IMBALANCE * class_sizes.min():
        if rows is None:
            return ridge(moments) @ moments.directions * (length * _MARGIN)
        return ridge_within(moments, rows) * (length * _MARGIN)

    basis = moments.directions
    if rows is not None:
        basis = basis @ rows.T
    return _COSINE_SCALE * unit(moments.sums @ basis)
