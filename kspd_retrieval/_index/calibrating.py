"""Calibrates an index on the best queries that it has, and tries on them whether keypoints help."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._data import is_catalogue
from .._embedding import some_of
from .._files import digest_of
from .._recognition import FEWEST_IMAGES, Calibration, Evidence, Source
from .given_queries import GivenQueries
from .naming import sampled_queries, studio_pictures
from .own_queries import centre_of, own_evidence, sampled_evidence
from .records import Filter
from .store import Store
from .verifying import Verifier, nearest_of_classes, worth_verifying

_QUERIES_TRIED = 192
# First a few queries are compared with their own class alone. That settles it for things that keypoints never match.
_PROBED, _MATCHED, _SOME_SUPPORT = 16, 4, 0.1
_CLASSMATES = 256


class _Query(NamedTuple):
    picture: Path | bytes
    vector: np.ndarray
    label: str | None


class _Trial:
    """Adds the support of keypoints to evidence. `copies` has the pictures of `given` that are not stored yet."""

    def __init__(
        self, verifier: Verifier, store: Store, whole: Evidence, given: GivenQueries | None, copies: Mapping[str, bytes]
    ) -> None:
        self._verifier, self._store, self._whole, self._given, self._copies = verifier, store, whole, given, copies
        self._studio = studio_pictures(store)
        self._scenes = dict(zip(whole.digests.tolist(), whole.scenes.tolist(), strict=True))

    def _queries(self, digests: list[str]) -> dict[str, _Query]:
        store = self._store
        if self._given is None:
            records = [record for record in store.find("digest", digests) if not record.removed]
            records = [
                each for each in records if store.has_image(each) and digest_of(store.image_of(each)) == each.digest
            ]
            vectors = store.vectors([record.id for record in records])
            return {
                str(record.digest): _Query(store.image_of(record), vector, record.label)
                for record, vector in zip(records, vectors, strict=True)
            }
        pictures = store.documents("calibration", digests) | {d: self._copies[d] for d in digests if d in self._copies}
        vectors_of = dict(zip(self._given.digests.tolist(), self._given.vectors, strict=True))
        return {digest: _Query(pictures[digest], vectors_of[digest], None) for digest in digests if digest in pictures}

    def _references(self, digest: str, query: _Query, labels: set[str]) -> dict[str, str]:
        """Return the image to compare with for each class. One of the index's own must not meet its own scene."""
        store, scene = self._store, self._scenes[digest]
        in_studio = store.find("id", [id for label in labels for id in self._studio.get(label, ())])
        apart_ids = [each.id for each in in_studio if self._given or self._scenes.get(each.digest) != scene]
        studio = (
            nearest_of_classes(store, query.vector, sorted(labels), Filter().also("id", apart_ids)) if apart_ids else {}
        )
        labels = labels - studio.keys()
        nearest = nearest_of_classes(store, query.vector, sorted(labels - {query.label}), Filter())
        if self._given:
            return nearest | studio
        rivals = store.find("id", nearest.values())
        nearest = {str(each.label): each.id for each in rivals if self._scenes.get(each.digest) != scene}
        if query.label in labels:
            ids = store.search(query.vector[None], _CLASSMATES, Filter().also("label", query.label)).nearest.ids[0]
            digests = {record.id: record.digest for record in store.find("id", set(ids) - {None})}
            if apart := [id for id in ids if self._scenes.get(digests.get(id), scene) != scene]:
                nearest[query.label] = apart[0]
        return nearest | studio

    def supported(self, digests: list[str], only_truths: bool = False) -> Evidence:
        """Return the rows of these queries, with their support."""
        queries = self._queries(digests)
        evidence = self._whole.at(np.isin(self._whole.digests, list(queries)))
        is_due = worth_verifying(evidence.cosines)
        if only_truths:
            is_due &= evidence.labels == evidence.truths[:, None]
        references = [
            self._references(digest, query, set(evidence.labels[is_due & (evidence.digests == digest)[:, None]]))
            for digest, query in queries.items()
        ]
        pictures, ids = [query.picture for query in queries.values()], [set(each.values()) for each in references]
        support = np.zeros_like(evidence.support)
        for digest, of_query, found in zip(queries, references, self._verifier.alignments(pictures, ids), strict=True):
            for label, id in of_query.items():
                if alignment := found.get(id):
                    support[(evidence.digests == digest)[:, None] & (evidence.labels == label)] = alignment.support
        return replace(evidence, support=support * is_due)

    def run(self, calibration: Calibration, earlier: Calibration | None) -> Calibration:
        whole = self._whole
        asked = some_of(sorted(set(whole.digests[whole.is_asked].tolist()) - {""}), _QUERIES_TRIED)
        if earlier and earlier.verified and len(self._queries(asked)) < max(FEWEST_IMAGES, len(asked) // 2):
            return replace(calibration, verified=earlier.verified)  # The files may be on a disk that is not mounted.
        known = set(whole.digests[whole.is_known].tolist())
        probe = self.supported([digest for digest in asked if digest in known][:_PROBED], only_truths=True)
        if (probe.support > _SOME_SUPPORT).sum() < _MATCHED:
            return calibration
        # A catalogue's first photographs are too few to show clearly what its studio pictures are still worth.
        pictures, store = sum(map(len, self._studio.values())), self._store
        is_taught_catalogue = 2 * len(self._studio) >= store.count_classes() and 2 * pictures < store.count()
        return calibration.with_keypoints(self.supported(asked), is_taught_catalogue)


def _is_enough(evidence: Evidence) -> bool:
    return evidence.is_asked.sum() >= FEWEST_IMAGES and (evidence.is_known & evidence.is_asked).any()


def fit_calibration(
    store: Store,
    precision: float,
    given: GivenQueries | None,
    earlier: Calibration | None = None,
    verifier: Verifier | None = None,
    copies: Mapping[str, bytes] | None = None,
) -> Calibration:
    """Calibrate on the images that the index was given for that, or else on sampled queries, its own images or views.

    Studio pictures say nothing of how a photograph fares, so for them the views come before the index's own images.

    Args:
        earlier: See `Calibration.fit`. If it had no use for keypoints, they are tried again once the index has doubled.
        verifier: Without one, keypoints are not tried.
        copies: Those of `given`, by their digests, if they are not stored yet.
    """
    count = store.count()
    if given and given.is_synthetic and not is_catalogue(count, store.count_classes()):
        given = None
    evidence, centre = Evidence.nothing(), None
    is_sampled = False
    if (not given or given.is_synthetic) and len(sampled_queries(store)) >= FEWEST_IMAGES:
        centre = centre_of(store, earlier)
        is_sampled = _is_enough(evidence := sampled_evidence(store, centre))
    if is_sampled:
        given = None
    elif given:
        centre = centre_of(store, earlier)
        evidence = given.evidence(store, centre)
    if not is_sampled and (not given or not _is_enough(evidence) or (given.is_synthetic and not given.is_of_studio)):
        own, own_centre = own_evidence(store, earlier)
        if _is_enough(own) or not _is_enough(evidence):
            given, evidence, centre = None, own, own_centre

    source: Source = "own images" if not given else "synthetic views" if given.is_synthetic else "held-out images"
    calibration = Calibration.fit(evidence, source, precision, centre, earlier)
    calibration = replace(calibration, origin=given.origin if given else None)
    if calibration.source == "too few images" and earlier and earlier.source == "synthetic views":
        return earlier  # New views could not be drawn, for want of the model or the files.
    if verifier is None or calibration.source == "too few images":
        return calibration
    if earlier and not earlier.verified and earlier.source == source and count < 2 * earlier.tried_at:
        return replace(calibration, tried_at=earlier.tried_at)
    return _Trial(verifier, store, evidence, given, copies or {}).run(replace(calibration, tried_at=count), earlier)
