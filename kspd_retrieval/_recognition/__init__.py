"""Recognition, as functions of arrays: class statistics and neighbours in, labels and probabilities out."""

from .calibration import FEWEST_IMAGES, PRECISION, UNKNOWN_SHARE, Calibration, Expected, Source
from .evidence import KEPT_CLASSES, MOST_QUERIES, Evidence, HeldOut, Images
from .first_fit import chosen_and_fitted, fit_as_it_is
from .holding_out import MOST_CROSS_VALIDATED, Fitting, cross_validate, validate
from .metrics import Answers, calibration_error, reliability
from .rules import DampedRule, Rule
from .scores import NEIGHBOURS, SHORTLIST, Classifier, ClassSums, LeftOut, Neighbours, Shortlist

__all__ = [
    "FEWEST_IMAGES",
    "KEPT_CLASSES",
    "MOST_CROSS_VALIDATED",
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
    "Fitting",
    "HeldOut",
    "Images",
    "LeftOut",
    "Neighbours",
    "Rule",
    "Shortlist",
    "Source",
    "calibration_error",
    "chosen_and_fitted",
    "cross_validate",
    "fit_as_it_is",
    "reliability",
    "validate",
]
