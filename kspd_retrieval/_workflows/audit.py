"""Looking through DATA for wrong labels, duplicates, outliers and groups."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._console import say, warn
from .._data import Sample, View, classes_of, read_data
from .._distributed import Processes
from .._embedding import MAX_SAMPLE, Cache, Runner, cached, fit_to_collection, some_of
from .._errors import KSPDError
from .._files import StrPath
from .._models import ModelSource, best_model, names_backbone
from .._pooling import unit
from .._search.grouping import average_linkage, members_of, nearest_others
from .._search.suspects import Suspect, outliers, wrong_labels
from .duplicates import same_bytes, same_picture

_LONGEST = 4096
_RANK_FOR_OUTLIERS = 20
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


def _blind_runners(
    source: ModelSource | None, image_size: int | None, device: str | None, listed: Sequence[Sample]
) -> list[tuple[Runner, Sequence[Sample]]]:
    """Who embeds which images, with a head that has seen no label: one that learned a wrong label agrees with it."""
    model = best_model(source, image_size)
    if model.embedding_size > _LONGEST:
        raise KSPDError(f"An audit takes embeddings of up to {_LONGEST:,} values. Leave out --model, or use another.")
    runner = Runner.of(model, Processes.launched(device))
    if not set(model.classes or []).isdisjoint(classes_of(listed)):
        say(
            "The model was trained on these labels, and would agree with the wrong ones. "
            "For this audit its head is fitted again without them. The saved model is not changed."
        )
    elif not names_backbone(source):
        return [(runner, listed)]
    shuffled = some_of(listed, len(listed))
    sample, rest = shuffled[:MAX_SAMPLE], shuffled[MAX_SAMPLE:]
    on_maps = cached(runner, runner.encoder.maps, Cache(runner.processes), len(sample))
    on_maps.source.prepare([View(image.path) for image in sample])
    fit_to_collection(on_maps, sample)
    return [(on_maps, sample), (runner, rest)]


def _describe(
    runner: Runner, samples: Sequence[Sample], skipped: list[str]
) -> Iterator[tuple[Path, np.ndarray, np.ndarray]]:
    """Each image's embedding, and its gist: the last map's average, which tells one kind of thing from another."""
    for batch in runner.run([View(sample.path) for sample in samples], ["embedding", "last_map"], "Embedding"):
        for problem in batch.problems:
            warn(f"Skipped an image. {problem}")
        skipped += batch.problems
        vectors, gists = batch.tensors["embedding"], unit(batch.tensors["last_map"].float().mean((2, 3)))
        if not vectors.isfinite().all():
            raise KSPDError("The model gives embeddings that are not finite. Leave out --model, or use another.")
        paths = [samples[position].path for position in batch.positions]
        yield from zip(paths, vectors.cpu().numpy(), gists.cpu().numpy(), strict=True)


def _mislabelled(samples: Sequence[Sample], vectors: np.ndarray, picture: np.ndarray) -> list[Suspect]:
    """The copies of a picture under one label are judged as one image, or each would vouch for the others."""
    copies: dict[tuple[int, str], list[int]] = {}
    for position, sample in enumerate(samples):
        if sample.label is not None:
            copies.setdefault((picture[position], sample.label), []).append(position)
    positions = list(copies.values())
    found = wrong_labels(vectors[[first for first, *_ in positions]], [label for _, label in copies])
    return [suspect._replace(position=position) for suspect in found for position in positions[suspect.position]]


def _outliers(gists: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """By a neighbour that is far down the list, so that a few strangers do not vouch for each other."""
    _, firsts = np.unique(picture, return_index=True)
    if not (rank := min(_RANK_FOR_OUTLIERS, len(firsts) // 10)):
        return np.empty(0, int)
    return firsts[outliers(nearest_others(gists[firsts], rank)[0][:, -1])]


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
    parts = _blind_runners(model, image_size, device, dataset.samples)
    described = {path: pair for part in parts for path, *pair in _describe(*part, skipped)}
    if not (samples := [sample for sample in dataset.samples if sample.path in described]):
        raise KSPDError(f"None of the images in {data} could be read, so there is nothing to audit.")
    paths = [sample.path for sample in samples]
    vectors, gists = map(np.stack, zip(*map(described.__getitem__, paths), strict=True))
    first_with_bytes = same_bytes(paths)
    picture = same_picture(paths, vectors, first_with_bytes)
    return Audit(
        dataset.root,
        samples,
        vectors,
        _mislabelled(samples, vectors, picture),
        members_of(picture),
        first_with_bytes,
        _outliers(gists, picture),
        _groups(samples, vectors, picture),
        skipped,
    )
