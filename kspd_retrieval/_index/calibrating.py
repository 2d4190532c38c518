"""Calibrating an index: on held-out images, or on its own, each of which leaves itself out."""

from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np

from .._console import warn
from .._errors import KSPDError
from .calibration import PRECISION, Calibration, Outcomes
from .catalogue import AnyCatalogue, Catalogue, Gallery
from .labelled import Labelled, stored_selves
from .naming import NEIGHBOURS, Namer, Shortlist, fit_damping

FEWEST_IMAGES = 30
_FEW_ANSWERED = 0.1
_MOST_IMAGES, _MOST_VALUES = 2048, 2**24
# An index calibrates itself again when this share of it has changed. A fit on held-out images is worth keeping longer.
_CHANGED_SHARE, _CHANGED_SHARE_AFTER_HELD_OUT = 0.05, 0.25
# Where the images include no unknown class, this share of the queries to come is taken to be unknown.
_UNKNOWN_AFTER_OWN, _UNKNOWN_AFTER_HELD_OUT = 0.2, 0.05
# A model names the images that it was trained on all too well. So they count as a few queries, of which some fail.
_TRAINED_COUNT_AS, _TRAINED_RIGHT = 5, 0.9


def _sample_size(dim: int) -> int:
    return min(_MOST_IMAGES, max(FEWEST_IMAGES, _MOST_VALUES // dim))


def damping_of(catalogue: Catalogue) -> np.ndarray:
    vectors = catalogue.vectors(catalogue.sample(_sample_size(catalogue.settings.dim)))[1]
    return fit_damping(vectors) if len(vectors) else vectors


def _outcomes(
    shortlist: Shortlist, labels: np.ndarray, unknown_share: float, weights: np.ndarray, at_most: np.ndarray | float = 1
) -> Outcomes:
    """Each query counts a second time, by `unknown_share`, as one of a class that the index lacks."""
    right = (shortlist.labels[:, 0] == labels) * at_most
    pairs = zip(vars(shortlist).values(), vars(shortlist.without(labels)).values(), strict=True)
    return Outcomes(
        Shortlist(*map(np.concatenate, pairs)),
        np.concatenate([right, np.zeros_like(right)]),
        np.concatenate([(1 - unknown_share) * weights, unknown_share * weights]),
    )


def _shortlist(catalogue: Catalogue, gallery: Gallery, namer: Namer, images: Labelled) -> Shortlist:
    neighbours = gallery.search(catalogue, images.vectors, NEIGHBOURS, left_out=images.own_rows)
    return namer.shortlist(catalogue, images.vectors, neighbours, stored_selves(catalogue, images.own_rows))


def on_own_images(catalogue: Catalogue, gallery: Gallery, namer: Namer, precision: float) -> Calibration:
    """Only an image whose class has another can be asked about.

    A class counts as one query, since its photographs are often shots of one scene.
    """
    rows = catalogue.sample(_sample_size(catalogue.settings.dim), with_classmates=True)
    if len(rows) < FEWEST_IMAGES or catalogue.count_classes() < 2:
        return Calibration.unfitted(precision)
    images = Labelled.stored(catalogue, rows)
    trained = set(catalogue.trained_classes())
    is_trained = np.array([label in trained for label in images.labels])
    _, classes, sizes = np.unique(images.labels, return_inverse=True, return_counts=True)
    weights = np.where(is_trained, _TRAINED_COUNT_AS / max(1, is_trained.sum()), 1 / sizes[classes]).clip(max=1)
    shortlist, at_most = _shortlist(catalogue, gallery, namer, images), np.where(is_trained, _TRAINED_RIGHT, 1)
    outcomes = _outcomes(shortlist, images.labels, _UNKNOWN_AFTER_OWN, weights, at_most)
    return Calibration.fit(outcomes, "own images", precision)


def on_held_out(
    catalogue: Catalogue, gallery: Gallery, namer: Namer, precision: float, images: Labelled
) -> Calibration:
    share = _UNKNOWN_AFTER_HELD_OUT if images.known_to(catalogue).all() else 0
    outcomes = _outcomes(_shortlist(catalogue, gallery, namer, images), images.labels, share, np.ones(len(images)))
    calibration = Calibration.fit(outcomes, "held-out images", precision)
    probabilities = calibration.probabilities(outcomes.shortlist)[: len(images), 0]
    if (answered := np.mean(probabilities >= calibration.threshold)) < _FEW_ANSWERED:
        warn(
            f"To be right {precision:.0%} of the time, the index may answer only {answered:.0%} of such queries. "
            "Lower --precision, or add the classes that it mistakes: `kspd index evaluate --html` shows them."
        )
    return replace(calibration, origin=images.origin)


def usable(catalogue: Catalogue, images: Labelled | None) -> Labelled | None:
    """Those that are held out, if they are enough. Too few do not replace an earlier fit on held-out images."""
    has_better = (catalogue.settings.calibration or {}).get("source") == "held-out images"
    if images is None:
        if has_better:
            warn("This replaces a calibration on held-out images. To keep its benefit, give that DATA again.")
        return None
    if images.model != catalogue.settings.model:
        raise KSPDError("The index got another model while DATA was embedded. Nothing was changed. Try again.")
    held_out = images.only(images.own_rows < 0)
    if len(held_out) < len(images):
        warn(f"Left out {len(images) - len(held_out):,} images that are in the index, and so are not held out.")
    if len(held_out) >= FEWEST_IMAGES:
        return held_out
    cause = f"DATA has too few images to calibrate on: {len(held_out)}, where {FEWEST_IMAGES} are needed."
    if has_better:
        raise KSPDError(f"{cause} The earlier calibration stays. Give more images.")
    warn(f"{cause} Using the index's own.")
    return None


def calibrate(
    catalogue: Catalogue, gallery: Gallery, precision: float, held_out: Labelled | None = None
) -> Calibration:
    """It counts once the writer's transaction is committed."""
    catalogue.set_damping(damping := damping_of(catalogue))
    tools = catalogue, gallery, Namer.of(catalogue, gallery, damping)
    calibration = on_held_out(*tools, precision, held_out) if held_out else on_own_images(*tools, precision)
    catalogue.settings.calibration, catalogue.settings.uncalibrated = asdict(calibration), 0
    return calibration


def warn_if_unfitted(calibration: Calibration) -> None:
    if calibration.source == "too few images":
        warn(
            f"The index has too few images to calibrate: that takes {FEWEST_IMAGES} in classes of two or more, and two "
            "classes. Its probabilities are a rough guess until it grows, or `kspd index calibrate` gets DATA."
        )


def calibrate_if_due(
    catalogue: AnyCatalogue, gallery_of: Callable[[AnyCatalogue], Gallery], new_model: bool = False
) -> None:
    """When the index first has labels, and whenever it has changed much."""
    settings = catalogue.settings
    before = Calibration(**settings.calibration) if settings.calibration else None
    if before is None and not catalogue.count_classes():
        return
    held_out = before is not None and before.source == "held-out images"
    share = _CHANGED_SHARE_AFTER_HELD_OUT if held_out else _CHANGED_SHARE
    if before and not new_model and settings.uncalibrated <= share * settings.count:
        return
    after = calibrate(catalogue, gallery_of(catalogue), before.precision if before else PRECISION)
    if before is None:
        warn_if_unfitted(after)
    elif held_out:
        warn(
            "The index has changed much, so its calibration on held-out images has lapsed. "
            "Run `kspd index calibrate` with your held-out DATA again."
        )
