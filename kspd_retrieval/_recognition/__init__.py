"""Recognition, as functions of arrays: class statistics and neighbours in, labels and probabilities out."""

from .calibration import FEWEST_IMAGES, PRECISION, UNKNOWN_SHARE, Calibration, Expected
from .evidence import KEPT_CLASSES, MOST_QUERIES, Evidence, HeldOut, Images
from .metrics import Answers, calibration_error, reliability
from .rules import DampedRule, Rule
from .scores import NEIGHBOURS, SHORTLIST, Classifier, ClassSums, LeftOut, Neighbours, Shortlist

__all__ = [
    "FEWEST_IMAGES",
    "KEPT_CLASSES",
    "MOST_QUERIES",
    "NEIGHBOURS",
    "PRECISION",
    "SHORTLIST",
    "UNKNOWN_SHARE",
    "Answers",
    "Calibration",
    "ClassSums",
    "Classifier",
    "DampedRule",
    "Evidence",
    "Expected",
    "HeldOut",
    "Images",
    "LeftOut",
    "Neighbours",
    "Rule",
    "Shortlist",
    "calibration_error",
    "reliability",
]
