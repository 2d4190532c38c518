"""Looking through DATA for wrong labels, duplicates, outliers and groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._console import say
from .._data import Sample, classes_of, read_data
from .._distributed import Processes
from .._embedding import Runner, embed_samples, fit_to_collection
from .._errors import KSPDError
from .._files import StrPath
from .._models import ModelSource, best_model, names_backbone
from .._search.grouping import average_linkage, members_of, nearest_others
from .._search.suspects import Suspect, outliers, wrong_labels
from .duplicates import same_bytes, same_picture

_LONGEST = 4096
_NEIGHBOURS_OF_AN_OUTLIER = 5
_LOOSEST_GROUP = 0.2


@dataclass(frozen=True)
class Audit:
    """What was found, as positions in `samples`.

    Attributes:
        first_with_bytes: For each sample, the first that is the same file, byte for byte.
        skipped: A message for each image that could not be read.
    """

    root: Path
    samples: Sequence[Sample]
    vectors: np.ndarray
    mislabelled: Sequence[Suspect]
    duplicates: Sequence[np.ndarray]
    first_with_bytes: np.ndarray
    outliers: np.ndarray
    groups: Sequence[np.ndarray]
    skipped: Sequence[str]


def _embed_blind(
    source: ModelSource | None, image_size: int | None, device: str | None, listed: Sequence[Sample], skipped: list[str]
) -> tuple[list[Sample], np.ndarray]:
    """With a head that has seen none of these labels: one that has learned a wrong label agrees with it."""
    model = best_model(source, image_size)
    if model.embedding_size > _LONGEST:
        raise KSPDError(f"An audit takes embeddings of up to {_LONGEST:,} values. Leave out --model, or use another.")
    if has_seen := not set(model.classes or []).isdisjoint(classes_of(listed)):
        say("The model was trained on these labels, so its head is fitted again without them, in memory.")
    runner = Runner.of(model, Processes.launched(device))
    known = fit_to_collection(runner, listed) if has_seen or names_backbone(source) else {}
    chunks = list(embed_samples(runner, listed, skipped, known))
    vector_of = {sample.path: vector for chunk in chunks for sample, vector in zip(*chunk, strict=True)}
    if not (samples := [sample for sample in listed if sample.path in vector_of]):
        raise KSPDError("None of the images could be read, so there is nothing to audit.")
    return samples, np.stack([vector_of[sample.path] for sample in samples])


def _mislabelled(samples: Sequence[Sample], vectors: np.ndarray, picture: np.ndarray) -> list[Suspect]:
    """The copies of a picture under one label are judged as one image, or each would vouch for the others."""
    copies: dict[tuple[int, str], list[int]] = {}
    for position, sample in enumerate(samples):
        if sample.label is not None:
            copies.setdefault((picture[position], sample.label), []).append(position)
    positions = list(copies.values())
    found = wrong_labels(vectors[[first for first, *_ in positions]], [label for _, label in copies])
    return [suspect._replace(position=position) for suspect in found for position in positions[suspect.position]]


def _outliers(vectors: np.ndarray, picture: np.ndarray) -> np.ndarray:
    _, firsts = np.unique(picture, return_index=True)
    if len(firsts) <= _NEIGHBOURS_OF_AN_OUTLIER:
        return np.empty(0, int)
    return firsts[outliers(nearest_others(vectors[firsts], _NEIGHBOURS_OF_AN_OUTLIER)[0].mean(1))]


def _groups(samples: Sequence[Sample], vectors: np.ndarray, picture: np.ndarray) -> list[np.ndarray]:
    """Of the unlabelled images. A group's mean cosine is at least half of what nearest neighbours typically have."""
    (unlabelled,) = np.nonzero([sample.label is None for sample in samples])
    _, firsts, copy_of = np.unique(picture[unlabelled], return_index=True, return_inverse=True)
    if len(firsts) < 2:
        return []
    distinct = vectors[unlabelled[firsts]]
    threshold = max(_LOOSEST_GROUP, float(np.median(nearest_others(distinct, 1)[0])) / 2)
    return [unlabelled[group] for group in members_of(average_linkage(distinct, threshold)[copy_of])]


def audit(
    data: StrPath, model: ModelSource | None, split: str | None, image_size: int | None, device: str | None
) -> Audit:
    dataset, skipped = read_data(data, split), list[str]()
    say(f"Auditing {len(dataset.samples):,} images.")
    samples, vectors = _embed_blind(model, image_size, device, dataset.samples, skipped)
    paths = [sample.path for sample in samples]
    first_with_bytes = same_bytes(paths)
    picture = same_picture(paths, vectors, first_with_bytes)
    return Audit(
        dataset.root,
        samples,
        vectors,
        _mislabelled(samples, vectors, picture),
        members_of(picture),
        first_with_bytes,
        _outliers(vectors, picture),
        _groups(samples, vectors, picture),
        skipped,
    )
