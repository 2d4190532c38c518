"""Calibrates and measures an index on labelled DATA.

A query may itself be one of the index's images. That image is left out when the query is answered, since the query
would otherwise simply find itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from .._console import say, some, warn
from .._data import Sample, labelled
from .._embedding import embed_samples
from .._errors import KSPDError
from .._recognition import FEWEST_IMAGES, NEIGHBOURS, Answers, Calibration
from .listing import Listing
from .model import IndexModel
from .naming import Calibrated, Namer, Recogniser
from .records import Record
from .results import Result, matches_of, results_of
from .search import Request, records_of_files, search
from .store import Store
from .teaching import class_records

# A calibration that answers a smaller share of its queries than this causes a warning.
_FEW_ANSWERED = 0.1


@dataclass(frozen=True)
class Queries:
    """Labelled images with their embeddings. Each array has a row for each image.

    Attributes:
        own: The image that each is in the index, or None.
        in_index: Whether the index has another image with its label.
        skipped: How many images could not be read.
    """

    samples: Sequence[Sample]
    labels: np.ndarray
    vectors: np.ndarray
    own: Sequence[Record | None]
    in_index: np.ndarray
    skipped: int

    @classmethod
    def embed(cls, store: Store, model: IndexModel, listing: Listing) -> Self:
        """Embed the listing's labelled images. Raises if the index has none of their classes."""
        settings, listing = store.state.settings, listing.renamed(class_records(store))
        wanted = labelled(listing.samples)
        if not wanted:
            raise KSPDError(
                f"{listing.root} has no labels. Put each class in a sub-folder, or give a table a `label` column."
            )
        listing.require_model(settings.model)
        skipped: list[str] = []
        if listing.vectors is None:
            chunks = embed_samples(model.runner(settings.model), wanted, skipped)
        else:
            chunks = listing.vectors.chunks(settings.dim)  # It yields the unlabelled images too.
        pairs = [pair for chunk in chunks for pair in zip(*chunk, strict=True) if pair[0].label is not None]
        if not pairs:
            raise KSPDError(f"None of the images in {listing.root} could be read.")

        samples, vectors = zip(*pairs, strict=True)
        labels = [sample.label for sample in samples]
        own, sizes = records_of_files(store, [sample.path for sample in samples]), store.class_sizes()
        counts_itself = [
            record is not None and record.label == label for record, label in zip(own, labels, strict=True)
        ]
        in_index = np.array([sizes.get(label, 0) for label in labels]) > counts_itself
        if not in_index.any():
            raise KSPDError(
                f"The index has no other image of any label in {listing.root} ({some(sorted(set(labels)), 3)}). "
                f"Its own labels are: {some(sorted(sizes), 3) or 'none'}. "
                "Give images of its classes, with the labels spelled alike."
            )
        return cls(samples, np.array(labels, object), np.stack(vectors), own, in_index, len(skipped))


def calibrate(store: Store, model: IndexModel, listing: Listing | None, precision: float) -> Recogniser:
    """Fit a calibration on the listing's images that are not in the index, or else on the index's own."""
    if not store.count_classes():
        raise KSPDError(f"The index {store.name} has no labels, so it names nothing. Add labelled images.")
    was_held_out = Calibrated.read(store).is_held_out
    if listing is None:
        if was_held_out:
            warn(
                "This replaces a calibration on held-out images with a rougher one on the index's "
                "own images. To get the better one back, calibrate with that DATA again."
            )
        return Recogniser.on_own_images(store, precision)

    queries = Queries.embed(store, model, listing)
    held_out = np.flatnonzero([record is None for record in queries.own])
    if left_out := len(queries.own) - len(held_out):
        warn(f"Left out {left_out:,} images that are in the index, and so are not held out.")
    if len(held_out) < FEWEST_IMAGES:
        cause = f"DATA has too few images to calibrate on: {len(held_out)} of the {FEWEST_IMAGES} needed."
        if was_held_out:
            raise KSPDError(f"{cause} The earlier calibration stays. Give more images.")
        warn(f"{cause} The index uses its own images instead.")
        return Recogniser.on_own_images(store, precision)

    namer = Namer.fitted(store)
    shortlist = namer.shortlist_of(store, queries.vectors[held_out], own=[])
    calibration = Calibration.on_held_out(shortlist, queries.labels[held_out], queries.in_index[held_out], precision)
    answered = np.mean(calibration.probabilities(shortlist)[:, 0] >= calibration.threshold)
    if answered < _FEW_ANSWERED:
        warn(
            f"For a precision of {precision:.0%}, the index has to call {1 - answered:.0%} of these "
            "queries unknown. Lower --precision, or add images of the classes that it gets wrong. "
            "`kspd index evaluate --html` shows which those are."
        )
    return Recogniser(namer, replace(calibration, origin=listing.name))


@dataclass(frozen=True)
class Assessment(Answers):
    """Labelled queries, with the index's result for each. `skipped` counts the images that could not be read."""

    queries: Sequence[Sample]
    results: Sequence[Result]
    calibration: Calibration
    skipped: int

    def metrics(self) -> dict[str, Any]:
        """Return the figures that `Index.evaluate` lists."""
        metrics = super().metrics()
        per_class = metrics.pop("per_class")
        return metrics | {"skipped": self.skipped, "per_class": per_class}


def assess(store: Store, model: IndexModel, recogniser: Recogniser, listing: Listing) -> Assessment:
    queries = Queries.embed(store, model, listing)
    if queries.in_index.all() and store.count_classes() == 1:
        raise KSPDError(
            "The index has one class, and every query belongs to it, so no answer could be "
            "wrong. Add other classes to the index or to the queries."
        )
    if stored_count := sum(record is not None for record in queries.own):
        say(
            f"Queries that are also in the index: {stored_count:,}. Such a query cannot match "
            "itself, but it is still easier than a new image."
        )
    namer, calibration = recogniser
    if calibration.origin == listing.name:
        warn(
            "The index was calibrated on these images, so its calibration error and its "
            "precision look better here than they would on new images."
        )
    found, nearest = search(store, queries.vectors, Request(NEIGHBOURS), queries.own)
    results = results_of(matches_of(found), namer.shortlist(store, queries.vectors, nearest, queries.own), calibration)
    return Assessment(
        labels=queries.labels,
        in_index=queries.in_index,
        right=queries.labels == np.array([result.label for result in results], object),
        probabilities=np.array([result.probability for result in results]),
        answered=np.array([result.known for result in results]),
        queries=queries.samples,
        results=results,
        calibration=calibration,
        skipped=queries.skipped,
    )
