"""Calibrates an index, and decides when it must be calibrated again.

Held-out images, which are not in the index, give the best calibration. Without them, the index
uses its own images as queries, and leaves each one out while it is answered.
"""

from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np

from .._console import warn
from .._errors import KSPDError
from .calibration import PRECISION, Calibration, Outcomes
from .catalogue import AnyCatalogue, Catalogue
from .gallery import Gallery
from .labelled import Labelled, stored_queries
from .naming import NEIGHBOURS, Namer, Shortlist, fit_damping

FEWEST_IMAGES = 30
# A calibration that answers a smaller share of its queries than this causes a warning.
_FEW_ANSWERED = 0.1

# The limits on a sample of the index's own images: in images, and in the values of their vectors.
_MOST_IMAGES = 2048
_MOST_VALUES = 2**24

# An index calibrates itself again when this share of its images has changed. A calibration on
# held-out images is better than the one that would replace it, so it is kept for longer.
_CHANGED_SHARE = 0.05
_CHANGED_SHARE_AFTER_HELD_OUT = 0.25

# If the images include no unknown class, this share of future queries is assumed to be unknown.
_UNKNOWN_SHARE_FOR_OWN = 0.2
_UNKNOWN_SHARE_FOR_HELD_OUT = 0.05

# A model recognises its training images far better than new ones. So all the images of the classes
# that it was trained on count together as only a few queries, and never as wholly right.
_TRAINED_TOTAL_WEIGHT = 5
_TRAINED_CREDIT = 0.9


def _sample_size(dim: int) -> int:
    return min(_MOST_IMAGES, max(FEWEST_IMAGES, _MOST_VALUES // dim))


def damping_of(catalogue: Catalogue) -> np.ndarray:
    """Return `fit_damping` of a sample of the index, or no directions if the index is empty."""
    _, vectors = catalogue.vectors(catalogue.sample(_sample_size(catalogue.settings.dim)))
    return fit_damping(vectors) if len(vectors) else vectors


def _outcomes(
    shortlist: Shortlist,
    labels: np.ndarray,
    unknown_share: float,
    weights: np.ndarray,
    credit: np.ndarray | float = 1,
) -> Outcomes:
    """Compare the answers with the true `labels`, and add simulated queries of unknown classes.

    Each query appears twice. The second time, its own class is removed from its shortlist, so that
    it stands for a class that the index lacks, and any answer is wrong.

    Args:
        unknown_share: The share of each query's weight that goes to its second appearance.
        weights: How much each query counts, (queries,).
        credit: What a right answer is worth, from 0 to 1.
    """
    right = (shortlist.labels[:, 0] == labels) * credit
    return Outcomes(
        shortlist=shortlist.followed_by(shortlist.without(labels)),
        right=np.concatenate([right, np.zeros_like(right)]),
        weights=np.concatenate([(1 - unknown_share) * weights, unknown_share * weights]),
    )


def _shortlist(catalogue: Catalogue, gallery: Gallery, namer: Namer, images: Labelled) -> Shortlist:
    neighbours = gallery.search(catalogue, images.vectors, NEIGHBOURS, left_out=images.own_rows)
    stored = stored_queries(catalogue, images.own_rows)
    return namer.shortlist(catalogue, images.vectors, neighbours, stored)


def on_own_images(catalogue: Catalogue, gallery: Gallery, namer: Namer, precision: float) -> Calibration:
    """Fit a calibration on a sample of the index's own images, if there are enough."""
    # An image that is alone in its class cannot be recognised once it is left out.
    rows = catalogue.sample(_sample_size(catalogue.settings.dim), with_classmates=True)
    if len(rows) < FEWEST_IMAGES or catalogue.count_classes() < 2:
        return Calibration.unfitted(precision)
    images = Labelled.stored(catalogue, rows)
    labels = images.labels
    trained = set(catalogue.trained_classes())
    is_trained = np.array([label in trained for label in labels])

    # A class that the model was not trained on counts as one query, since its photographs are
    # often shots of one scene.
    _, classes, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    trained_weight = _TRAINED_TOTAL_WEIGHT / max(1, is_trained.sum())
    weights = np.where(is_trained, trained_weight, 1 / class_sizes[classes]).clip(max=1)
    credit = np.where(is_trained, _TRAINED_CREDIT, 1)

    shortlist = _shortlist(catalogue, gallery, namer, images)
    outcomes = _outcomes(shortlist, labels, _UNKNOWN_SHARE_FOR_OWN, weights, credit)
    return Calibration.fit(outcomes, "own images", precision)


def on_held_out(
    catalogue: Catalogue, gallery: Gallery, namer: Namer, precision: float, images: Labelled
) -> Calibration:
    """Fit a calibration on labelled images that are not in the index."""
    all_known = images.known_to(catalogue).all()
    unknown_share = _UNKNOWN_SHARE_FOR_HELD_OUT if all_known else 0
    shortlist = _shortlist(catalogue, gallery, namer, images)
    outcomes = _outcomes(shortlist, images.labels, unknown_share, np.ones(len(images)))
    calibration = Calibration.fit(outcomes, "held-out images", precision)

    probabilities = calibration.probabilities(shortlist)[:, 0]
    answered = np.mean(probabilities >= calibration.threshold)
    if answered < _FEW_ANSWERED:
        warn(
            f"For a precision of {precision:.0%}, the index has to call {1 - answered:.0%} of these "
            "queries unknown. Lower --precision, or add images of the classes that it gets wrong. "
            "`kspd index evaluate --html` shows which those are."
        )
    return replace(calibration, origin=images.origin)


def usable(catalogue: Catalogue, images: Labelled | None) -> Labelled | None:
    """Return the images that are held out, or None if the index must use its own images instead.

    Raises:
        KSPDError: If too few are held out and the index has a calibration on held-out images,
            which is then kept. Also if the index's model has changed since they were embedded.
    """
    current = catalogue.settings.calibration or {}
    has_held_out_calibration = current.get("source") == "held-out images"
    if images is None:
        if has_held_out_calibration:
            warn(
                "This replaces a calibration on held-out images with a rougher one on the index's "
                "own images. To get the better one back, calibrate with that DATA again."
            )
        return None
    if images.model != catalogue.settings.model:
        raise KSPDError(
            "The index was rebuilt with another model while DATA was being embedded. Nothing was changed. Try again."
        )

    held_out = images.only(images.own_rows < 0)
    if left_out := len(images) - len(held_out):
        warn(f"Left out {left_out:,} images that are in the index, and so are not held out.")
    if len(held_out) >= FEWEST_IMAGES:
        return held_out
    cause = f"DATA has too few images to calibrate on: {len(held_out)} of the {FEWEST_IMAGES} needed."
    if has_held_out_calibration:
        raise KSPDError(f"{cause} The earlier calibration stays. Give more images.")
    warn(f"{cause} The index uses its own images instead.")
    return None


def calibrate(
    catalogue: Catalogue, gallery: Gallery, precision: float, held_out: Labelled | None = None
) -> Calibration:
    """Fit the damping and the calibration, and put both in a writer's catalogue.

    Readers see them once the writer's change is stored.
    """
    damping = damping_of(catalogue)
    catalogue.set_damping(damping)
    namer = Namer.of(catalogue, gallery, damping)
    if held_out:
        calibration = on_held_out(catalogue, gallery, namer, precision, held_out)
    else:
        calibration = on_own_images(catalogue, gallery, namer, precision)
    catalogue.settings.calibration = asdict(calibration)
    catalogue.settings.uncalibrated = 0
    return calibration


def warn_if_unfitted(calibration: Calibration) -> None:
    if calibration.source == "too few images":
        warn(
            f"The index has too few images to calibrate. It needs two classes, and {FEWEST_IMAGES} "
            "images in classes of two or more. Its probabilities are a rough guess until you add "
            "images, or run `kspd index calibrate` with held-out DATA."
        )


def calibrate_if_due(
    catalogue: AnyCatalogue, gallery_of: Callable[[AnyCatalogue], Gallery], new_model: bool = False
) -> None:
    """Calibrate on the index's own images if it first has labels, or if it has changed much.

    Args:
        gallery_of: Returns the gallery of all images. It is called only if a calibration is due.
        new_model: Whether the index has just got another model, which always makes one due.
    """
    settings = catalogue.settings
    if not settings.calibration:
        if catalogue.count_classes():
            warn_if_unfitted(calibrate(catalogue, gallery_of(catalogue), PRECISION))
        return

    previous = Calibration(**settings.calibration)
    was_held_out = previous.source == "held-out images"
    share = _CHANGED_SHARE_AFTER_HELD_OUT if was_held_out else _CHANGED_SHARE
    if not new_model and settings.uncalibrated <= share * settings.count:
        return
    calibrate(catalogue, gallery_of(catalogue), previous.precision)
    if was_held_out:
        cause = "has a new model" if new_model else "has changed many of its images"
        warn(
            f"The index {cause}, so your calibration was replaced by a rough one. "
            "Run `kspd index calibrate` with your calibration images again."
        )
