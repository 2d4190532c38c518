"""`kspd audit`: finding wrong labels, duplicates, outliers and groups of similar images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._console import say, warn
from .._data import Sample, View, classes_of, model_for, read_data
from .._distributed import Processes
from .._embedding import MAX_SAMPLE, Cache, Runner, cached, fit_to_collection, some_of
from .._errors import KSPDError
from .._files import StrPath
from .._models import ImageSize, ModelSource, names_backbone
from .._pooling import unit
from .._search.grouping import average_linkage, members_of, nearest_others
from .._search.suspects import Suspect, outliers, wrong_labels
from .duplicates import same_bytes, same_picture

_MAX_EMBEDDING_SIZE = 4096
_RANK_FOR_OUTLIERS = 20
_MIN_GROUP_COSINE = 0.2


@dataclass(frozen=True)
class Audit:
    """What an audit found. Images are referred to by their positions in `samples`.

    Attributes:
        samples: The images that could be read.
        vectors: Their embeddings, of shape (images, dim).
        mislabelled: The images whose label is probably wrong, the likeliest first.
        duplicates: Each set of copies of one picture.
        first_with_bytes: For each image, the first image whose file is identical to its own.
        picture_ids: A number for each image, which the copies of one picture share.
        outliers: The images that are unlike all the others, the strangest first.
        groups: Each group of similar unlabelled images.
        skipped: A message for each image that could not be read.
    """

    root: Path
    samples: Sequence[Sample]
    vectors: np.ndarray
    mislabelled: Sequence[Suspect]
    duplicates: Sequence[np.ndarray]
    first_with_bytes: np.ndarray
    picture_ids: np.ndarray
    outliers: np.ndarray
    groups: Sequence[np.ndarray]
    skipped: Sequence[str]


class _Description(NamedTuple):
    """Two unit vectors that describe an image.

    The embedding separates similar classes. The gist is the average of the last feature map, which
    is better at telling one broad kind of thing from another.
    """

    embedding: np.ndarray
    gist: np.ndarray


def _label_free_runners(
    source: ModelSource | None,
    image_size: ImageSize | None,
    device: str | None,
    listed: Sequence[Sample],
) -> list[tuple[Runner, Sequence[Sample]]]:
    """Returns runners whose head has not seen the labels, each with the images that it is to embed.

    A head that has learned a wrong label would agree with it. So such a head is fitted again
    without labels, on a sample of the images, as is a head that was never fitted. The sample's
    feature maps are then in a cache, so it gets its own runner.
    """
    model = model_for(source, listed, image_size)
    if model.embedding_size > _MAX_EMBEDDING_SIZE:
        raise KSPDError(
            f"An audit takes embeddings of up to {_MAX_EMBEDDING_SIZE:,} values. "
            "Leave out --model, or use another model."
        )
    runner = Runner.of(model, Processes.launched(device))
    knows_labels = not set(model.classes or []).isdisjoint(classes_of(listed))
    if knows_labels:
        say(
            "The model was trained on these labels, and would agree with the wrong ones. "
            "For this audit its head is fitted again without them. The saved model is not changed."
        )
    elif not (names_backbone(source) or model.is_unfitted):
        return [(runner, listed)]
    shuffled = some_of(listed, len(listed))
    sample, rest = shuffled[:MAX_SAMPLE], shuffled[MAX_SAMPLE:]
    from_cache = cached(runner, runner.encoder.maps, Cache(runner.processes), len(sample))
    from_cache.source.prepare([View(image.path) for image in sample])
    fit_to_collection(from_cache, sample)
    return [(from_cache, sample), (runner, rest)]


def _describe(
    runner: Runner,
    samples: Sequence[Sample],
    skipped: list[str],
) -> Iterator[tuple[Path, _Description]]:
    """Yield each readable image's description, and add a message to `skipped` for the others."""
    views = [View(sample.path) for sample in samples]
    for batch in runner.run(views, ["embedding", "last_map"], "Embedding"):
        for problem in batch.problems:
            warn(f"Skipped an image. {problem}")
        skipped += batch.problems
        vectors = batch.tensors["embedding"]
        gists = unit(batch.tensors["last_map"].float().mean((2, 3)))
        if not vectors.isfinite().all():
            raise KSPDError(
                "The model returns embeddings that are not finite. Leave out --model, or use another model."
            )
        rows = zip(batch.positions, vectors.cpu().numpy(), gists.cpu().numpy(), strict=True)
        for position, vector, gist in rows:
            yield samples[position].path, _Description(vector, gist)


def _mislabelled(
    samples: Sequence[Sample],
    vectors: np.ndarray,
    picture_ids: np.ndarray,
) -> list[Suspect]:
    """The images whose label is probably wrong.

    Copies of one picture under one label count as one image, or they would vouch for each other.
    """
    copies: dict[tuple[int, str], list[int]] = {}
    for position, sample in enumerate(samples):
        if sample.label is not None:
            copies.setdefault((picture_ids[position], sample.label), []).append(position)
    copy_sets = list(copies.values())
    firsts = [positions[0] for positions in copy_sets]
    labels = [label for _, label in copies]
    suspects = []
    for suspect in wrong_labels(vectors[firsts], labels):
        suspects += [suspect._replace(position=copy) for copy in copy_sets[suspect.position]]
    return suspects


def _outliers(gists: np.ndarray, picture_ids: np.ndarray) -> np.ndarray:
    """The images that are unusually far from their k-th nearest neighbour.

    k is large, so that a few strange images cannot vouch for each other. With fewer than ten
    distinct pictures, none is an outlier.
    """
    _, firsts = np.unique(picture_ids, return_index=True)
    k = min(_RANK_FOR_OUTLIERS, len(firsts) // 10)
    if k == 0:
        return np.empty(0, int)
    cosines, _ = nearest_others(gists[firsts], k)
    return firsts[outliers(cosines[:, -1])]


def _groups(
    samples: Sequence[Sample],
    vectors: np.ndarray,
    picture_ids: np.ndarray,
) -> list[np.ndarray]:
    """Cluster the unlabelled images.

    Two clusters are joined while their mean cosine is at least half of the median cosine between
    nearest neighbours, and at least `_MIN_GROUP_COSINE`.
    """
    unlabelled = np.flatnonzero([sample.label is None for sample in samples])
    _, firsts, copy_of = np.unique(picture_ids[unlabelled], return_index=True, return_inverse=True)
    if len(firsts) < 2:
        return []
    distinct = vectors[unlabelled[firsts]]
    nearest_cosines, _ = nearest_others(distinct, 1)
    threshold = max(_MIN_GROUP_COSINE, float(np.median(nearest_cosines)) / 2)
    group_ids = average_linkage(distinct, threshold)[copy_of]
    return [unlabelled[group] for group in members_of(group_ids)]


def audit(
    data: StrPath,
    model: ModelSource | None,
    split: str | None,
    image_size: ImageSize | None,
    device: str | None,
) -> Audit:
    """Embed the images of `data`, and look for problems among them. No file is changed."""
    dataset = read_data(data, split)
    say(f"Auditing {len(dataset.samples):,} images.")
    skipped: list[str] = []
    described: dict[Path, _Description] = {}
    for runner, images in _label_free_runners(model, image_size, device, dataset.samples):
        described.update(_describe(runner, images, skipped))
    samples = [sample for sample in dataset.samples if sample.path in described]
    if not samples:
        raise KSPDError(f"None of the images in {data} could be read, so there is nothing to audit.")
    paths = [sample.path for sample in samples]
    vectors = np.stack([described[path].embedding for path in paths])
    gists = np.stack([described[path].gist for path in paths])
    first_with_bytes = same_bytes(paths)
    picture_ids = same_picture(paths, vectors, first_with_bytes)
    return Audit(
        root=dataset.root,
        samples=samples,
        vectors=vectors,
        mislabelled=_mislabelled(samples, vectors, picture_ids),
        duplicates=members_of(picture_ids),
        first_with_bytes=first_with_bytes,
        picture_ids=picture_ids,
        outliers=_outliers(gists, picture_ids),
        groups=_groups(samples, vectors, picture_ids),
        skipped=skipped,
    )
