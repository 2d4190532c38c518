"""Recognition, as functions of arrays: class statistics and neighbours in, labels and probabilities out."""

from .calibration import FEWEST_IMAGES, PRECISION, Calibration
from .metrics import Answers, calibration_error, reliability
from .scores import NEIGHBOURS, Classifier, ClassSums, Neighbours, Shortlist, fit_damping

__all__ = [
    "FEWEST_IMAGES",
    "NEIGHBOURS",
    "PRECISION",
    "Answers",
    "Calibration",
    "ClassSums",
    "Classifier",
    "Neighbours",
    "Shortlist",
    "calibration_error",
    "fit_damping",
    "reliability",
]
