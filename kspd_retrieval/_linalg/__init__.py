"""Computes kernel matrices, and the powers and logarithms of positive semi-definite matrices."""

from .functions import SOLVERS, matrix_log, matrix_power
from .gram import gaussian_gram, gram
from .products import product

__all__ = ["SOLVERS", "gaussian_gram", "gram", "matrix_log", "matrix_power", "product"]
