"""Finds held-out queries for an index that was given none.

An image that a head was fitted to lies closer to its class than any new one will. So the predictions that the model
brings along speak for the classes that it was fitted to. For the others, the index asks for its own images, each
without its scene.
"""

import tempfile
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from .._data import Sample, deal_folds, find_scenes, numbered, scene_in
from .._embedding import Collection as Fitted
from .._embedding import UnlabelledFolds
from .._models import PooledNet, fingerprint
from .._recognition import (
    KEPT_CLASSES,
    NEIGHBOURS,
    Calibration,
    ClassSums,
    Evidence,
    HeldOut,
    Images,
    LeftOut,
    Rule,
)
from .model import brought_evidence
from .naming import Namer, sampled_queries, shares_of_classes
from .records import Filter, Record, label_tag
from .store import Found, Store

FOLDS = 5
# The limits on a sample of the index's own images: in images, and in the values of their vectors.
_MOST_IMAGES = 2048
_MOST_VALUES = 2**24
_MOST_OF_A_CLASS = 64  # Unless there are too few classes to fill the sample.
_DEEPEST_SEARCH = 256
_CLASSES_FOR_THE_CENTRE = 256
_MUCH_IN_COMMON = 0.5  # The mean cosine between classes, from which on their centre is subtracted.


def hold_out_from(collection: Fitted, model: PooledNet) -> None:
    """Give a model that was fitted to `collection` the predictions of heads that were fitted to folds of it."""
    positions = [i for i, sample in enumerate(collection.samples) if sample.label is not None]
    samples = [collection.samples[i] for i in positions]
    classes = numbered(sample.label for sample in samples)
    if len(set(classes)) < 2:
        return
    images = Images.of(samples, find_scenes(samples).numbers)
    folds, heads = deal_folds(classes, images.scenes, FOLDS), UnlabelledFolds(collection.sketches, model.embedding_size)
    parts = []
    if (folds < 0).all():  # Whole classes can still be held out, as unknown ones.
        folds = classes % FOLDS
    for fold in np.unique(folds[folds >= 0]):
        is_asked, is_held = folds == fold, np.zeros(len(collection.samples), bool)
        is_held[positions] = is_asked
        vectors = heads.without(is_held)[positions]
        asked = images.asked(vectors, is_asked, ~is_asked, learned=())
        parts += [asked, asked.as_unknown()]
    model.held_out = HeldOut.of(fingerprint(model), images, parts).as_bytes()


def images_of_classes(store: Store, sizes: Mapping[str, int], most: int = _MOST_IMAGES) -> list[Record]:
    """Return up to `most` images of these classes. Scenes must be whole, so they are taken class by class."""
    each = max(_MOST_OF_A_CLASS, most // max(1, len(sizes)))
    labels = sorted(sizes, key=label_tag)
    labels = labels[: 1 + np.searchsorted(np.cumsum([min(sizes[label], each) for label in labels]), most)]
    records = store.find("label", [label for label in labels if sizes[label] <= each])
    for label in (label for label in labels if sizes[label] > each):
        records += store.page(limit=each, label=label).records
    return sorted((record for record in records if not record.removed), key=lambda record: record.path or record.id)


def as_samples(store: Store, records: Sequence[Record], scratch: Path) -> list[Sample]:
    """Return the images as files. Pictures that are not files are written to `scratch`."""
    return [Sample(store.file_of(record, scratch), record.label, scene=scene_in(record.meta)) for record in records]


def _without_scenes(store: Store, vectors: np.ndarray, records: Sequence[Record], scenes: np.ndarray) -> Found:
    """Return each image's nearest neighbours outside its scene."""
    depth = min(_DEEPEST_SEARCH, NEIGHBOURS + int(np.bincount(scenes).max()))
    nearest = store.search(vectors, depth, Filter()).nearest
    scene_of = dict(zip((record.id for record in records), scenes.tolist(), strict=True))
    found_scenes = np.array([scene_of.get(id, -1) for id in nearest.ids.flat]).reshape(nearest.ids.shape)
    return nearest.without(found_scenes == scenes[:, None]).at(np.s_[:, :NEIGHBOURS])


def _of_own_images(store: Store, namer: Namer, sizes: Mapping[str, int], only: Collection[str] = ()) -> list[Evidence]:
    """Ask for a sample of the images of the classes in `sizes`, or `only` for those that have these digests."""
    records = images_of_classes(store, sizes, min(_MOST_IMAGES, _MOST_VALUES // store.state.settings.dim))
    labels, vectors = np.array([each.label for each in records], object), store.vectors([each.id for each in records])
    with tempfile.TemporaryDirectory() as scratch:
        scenes = find_scenes(as_samples(store, records, Path(scratch))).numbers

    groups = numbered(zip(labels, scenes, strict=True))
    sums = ClassSums.of([f"{group:09}" for group in groups], shares_of_classes(store, records))
    left_out = [LeftOut(i, labels[i], sums.counts[group], sums.totals[group]) for i, group in enumerate(groups)]
    nearest = _without_scenes(store, vectors, records, scenes)
    shortlist = namer.shortlist(store, vectors, nearest, left_out, length=KEPT_CLASSES)

    digests = np.array([record.digest or "" for record in records], str)
    is_new = np.isin(digests, list(only)) if only else np.array([label not in namer.learned for label in labels])
    is_new &= [each.images < sizes[each.label] for each in left_out]
    taken = Counter(labels.tolist())
    weights = np.array([sizes[label] / taken[label] for label in labels])
    weights *= sum(sizes.values()) / weights.sum()
    unknown = Evidence.of(shortlist, Images(labels, scenes, digests), namer.peers).as_unknown()
    truths = labels.copy()
    truths[~is_new] = None
    asked = Evidence.of(shortlist, Images(truths, scenes, digests), namer.peers)
    if only:
        return [asked.at(is_new), unknown.at(is_new)]
    return [replace(asked, weights=weights).at(is_new), unknown]


def sampled_evidence(store: Store, centre: np.ndarray | None) -> Evidence:
    """Ask for the images that were a random sample of a server's queries, before people labelled them."""
    digests = sampled_queries(store)
    labels = {record.label for record in store.find("digest", digests) if not record.removed}
    sizes = {label: size for label, size in store.class_sizes().items() if label in labels}
    if not sizes:
        return Evidence.nothing()
    return Evidence.joined(_of_own_images(store, Namer(store, Rule(centre=centre)), sizes, digests))


def _covered(brought: HeldOut, sizes: Mapping[str, int], learned: Collection[str | None]) -> dict[str, int]:
    """Return the sizes of the classes that are still much as they were when the model's images were held out."""
    shares = {label: sizes.get(label, 0) / size for label, size in brought.class_sizes.items()}
    return {label: sizes[label] for label, share in shares.items() if share >= 0.5 and (share <= 2 or label in learned)}


def _of_the_model(brought: HeldOut, covered: Mapping[str, int]) -> list[Evidence]:
    evidence = brought.evidence
    asked = evidence.at(evidence.is_asked & [truth in covered for truth in evidence.truths]).among(covered)
    asked = replace(asked, weights=np.full(len(asked), sum(covered.values()) / max(1, len(asked))))
    return [asked, evidence.at(evidence.stands_in).among(covered)]


def centre_of(store: Store, earlier: Calibration | None) -> np.ndarray | None:
    """Return what all classes have in common, if that is much, as it is under a head that was never fitted."""
    sums = store.class_sums(sorted(store.class_sizes(), key=label_tag)[:_CLASSES_FOR_THE_CENTRE])
    count, total = len(sums.labels), sums.means.sum(0)
    lengths = np.linalg.norm(sums.means, axis=1)
    if count < 2 or total @ total - lengths @ lengths <= _MUCH_IN_COMMON * (lengths.sum() ** 2 - lengths @ lengths):
        return None
    centre, before = total / count, earlier.rule.centre if earlier else None
    spread = 1 - centre @ centre
    return before if before is not None and np.square(centre - before).sum() < 0.1 * spread else centre


def own_evidence(store: Store, earlier: Calibration | None = None) -> tuple[Evidence, np.ndarray | None]:
    """Return what can be held out with no further images, and the `Rule.centre` that it was scored with."""
    sizes, brought = store.class_sizes(), brought_evidence(store)
    if len(sizes) < 2:
        return Evidence.nothing(), None
    namer = Namer(store, Rule())
    covered = _covered(brought, sizes, namer.learned) if brought else {}
    parts = _of_the_model(brought, covered) if brought and covered else []
    centre = None if covered else centre_of(store, earlier)
    if others := {label: size for label, size in sizes.items() if label not in covered}:
        own = _of_own_images(store, namer if centre is None else Namer(store, Rule(centre=centre)), others)
        parts += own[:1] if covered else own

    evidence = Evidence.joined(parts)
    if 2 * evidence.weights[evidence.is_asked].sum() < sum(sizes.values()):  # It says too little of the whole.
        evidence = evidence.unmeasured()
    return evidence, centre
