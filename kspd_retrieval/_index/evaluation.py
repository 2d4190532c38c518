"""Calibrates and measures an index on labelled DATA.

A query may itself be one of the index's images. That image is left out when the query is answered, since the query
would otherwise simply find itself.
"""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from .._console import some, warn
from .._data import Sample, classes_of, labelled, scenes_of_queries, share_scenes
from .._embedding import embed_samples, some_of
from .._errors import KSPDError
from .._recognition import FEWEST_IMAGES, MOST_QUERIES, NEIGHBOURS, Answers, Calibration, Evidence, Images
from .answering import Asked, answer
from .calibrating import fit_calibration
from .given_queries import GivenQueries, copies_of, evidence_of
from .listing import Listing
from .model import IndexModel
from .naming import Calibrated, Recogniser
from .own_queries import as_samples, images_of_classes
from .records import Record
from .results import Result, matches_of
from .search import Request, records_of_files, search
from .store import Store
from .verifying import Verifier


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
        settings, listing = store.state.settings, listing.renamed(store.renames())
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


def _share_scenes(store: Store, samples: Sequence[Sample]) -> np.ndarray:
    """Return which of the images are from the index's own scenes."""
    sizes = store.class_sizes()
    records = images_of_classes(
        store, {label: sizes[label] for label in classes_of(samples) if label in sizes}, MOST_QUERIES
    )
    with tempfile.TemporaryDirectory() as scratch:
        return share_scenes(samples, as_samples(store, records, Path(scratch)))


class Calibrating(NamedTuple):
    """A new calibration, with the images that the index is to keep for it, and the copies that it lacks."""

    calibration: Calibration
    given: GivenQueries | None
    copies: dict[str, bytes]


def calibrate(
    store: Store, model: IndexModel, listing: Listing | None, precision: float, verifier: Verifier
) -> Calibrating:
    """Fit a calibration on the listing's images that are new to the index, or else on what the index has."""
    if not store.count_classes():
        raise KSPDError(f"The index {store.name} has no labels, so it names nothing. Add labelled images.")
    was_held_out, kept = Calibrated.read(store).is_held_out, GivenQueries.read(store)
    if listing is None:
        calibration = fit_calibration(store, precision, kept, verifier=verifier)
        if was_held_out and calibration.source != "held-out images":
            warn(
                "This replaces a calibration on held-out images with one on the index's own images. "
                "To get the former back, calibrate with that DATA again."
            )
        return Calibrating(calibration, kept, {})

    queries = Queries.embed(store, model, listing)
    held_out = [i for i, record in enumerate(queries.own) if record is None]
    if left_out := len(queries.own) - len(held_out):
        warn(f"Left out {left_out:,} images that are in the index, and so are not held out.")
    held_out = sorted(some_of(held_out, MOST_QUERIES))
    is_shared = _share_scenes(store, [queries.samples[i] for i in held_out])
    if is_shared.any():
        warn(f"Left out {is_shared.sum():,} images from the scenes of the index's own, since those are too easy.")
    held_out = list(compress(held_out, ~is_shared))

    samples = [queries.samples[i] for i in held_out]
    if len(samples) >= FEWEST_IMAGES:
        given = GivenQueries.of(listing.name, samples, queries.vectors[held_out])
        copies = copies_of([sample.path for sample in samples])
        fitted = fit_calibration(store, precision, given, verifier=verifier, copies=copies)
        if fitted.source == "held-out images":
            return Calibrating(fitted, given, copies)
    cause = f"DATA has too few images to calibrate on: {len(samples)} of the {FEWEST_IMAGES} needed."
    if was_held_out:
        raise KSPDError(f"{cause} The earlier calibration stays. Give more images.")
    warn(f"{cause} The index uses its own images instead.")
    kept = kept if kept and kept.is_synthetic else None
    return Calibrating(fit_calibration(store, precision, kept, verifier=verifier), kept, {})


@dataclass(frozen=True)
class Assessment(Answers):
    """Labelled queries, with the index's result for each.

    Attributes:
        scenes: Each query's scene, as a number.
        evidence: What `calibrate` would be fitted on, if it were given these queries.
        sighted: The images that keypoints found in the queries, by their ids.
        skipped: How many images could not be read.
    """

    queries: Sequence[Sample]
    results: Sequence[Result]
    calibration: Calibration
    scenes: np.ndarray
    evidence: Evidence
    sighted: Mapping[str, Path | bytes]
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
        warn(
            f"Queries that are also in the index: {stored_count:,}. Such a query cannot match "
            "itself, but it is still easier than a new image."
        )
    is_new = np.array([record is None for record in queries.own])
    sampled = some_of(list(compress(queries.samples, is_new)), MOST_QUERIES)
    if (is_shared := _share_scenes(store, sampled)).any():
        warn(
            f"About {is_shared.mean():.0%} of the queries are from the index's own scenes, so the figures are too good."
        )
    calibration = recogniser.calibration
    if calibration.origin == listing.name:
        warn(
            "The index was calibrated on these images, so its calibration error and its "
            "precision look better here than they would on new images."
        )
    found, nearest = search(store, queries.vectors, Request(NEIGHBOURS), queries.own)
    pictures = [sample.path for sample in queries.samples] if calibration.verified and not listing.vectors else []
    asked = Asked(queries.vectors, pictures, queries.own, matches_of(found), nearest)
    results, support = answer(store, recogniser, asked, Request(NEIGHBOURS))
    scenes = scenes_of_queries(queries.samples).numbers

    # Each query is named by its position, in place of its digest.
    new = Images(queries.labels[is_new], scenes[is_new], np.flatnonzero(is_new))
    evidence = evidence_of(store, queries.vectors[is_new], new, calibration.rule.centre)
    for cells, labels, position in zip(evidence.support, evidence.labels, evidence.digests, strict=True):
        cells[:] = [support[position].get(label, 0) for label in labels]
    seen = {each.id: each for each in store.find("id", {result.sighting.id for result in results if result.sighting})}
    sighted = {id: store.image_of(record) for id, record in seen.items()}
    return Assessment(
        labels=queries.labels,
        in_index=queries.in_index,
        right=queries.labels == np.array([result.label for result in results], object),
        probabilities=np.array([result.probability for result in results]),
        answered=np.array([result.known for result in results]),
        queries=queries.samples,
        results=results,
        calibration=calibration,
        scenes=scenes,
        evidence=evidence,
        sighted=sighted,
        skipped=queries.skipped,
    )
