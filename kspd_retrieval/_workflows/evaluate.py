"""Measuring a stored model."""

import os
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from .._console import say, warn
from .._data import (
    PROTOCOLS,
    Dataset,
    DataSource,
    Sample,
    classes_of,
    fit_to_measure,
    has_roles,
    labelled,
    model_for,
    only_split,
    queries_and_gallery_of,
    read_data,
    require_real_classes,
    require_several_classes,
    scenes_of_queries,
    split_by_protocol,
    warn_if_disjoint,
    without_copies,
)
from .._distributed import Processes
from .._embedding import UNFITTED, Runner, fit_to_collection
from .._errors import KSPDError, require_choice
from .._files import absolute
from .._index import BrowsableIndex
from .._models import CATALOGUE, ModelSource, names_backbone
from .._reports import Figures
from .._search import measure, require_reranker
from .measuring import figures_of, warn_of_shared_scenes
from .run_folder import RECIPE

_ALL_COPIES = "Every image to measure is a copy of a training or gallery image. Give other photographs."


def _protocol_of(model: ModelSource) -> str:
    """The protocol of the run that `model` names, or that it lies in."""
    if not callable(model):
        folder = absolute(str(model).removeprefix("local-dir:"))
        run = folder.parent if folder.name == "model" else folder
        file = run / RECIPE
        if file.is_file():
            try:
                return tomllib.loads(file.read_text(encoding="utf-8-sig"))["data"]["protocol"]
            except (ValueError, KeyError) as error:
                raise KSPDError(f"{file} names no protocol ({error}). Give one with --protocol.") from None
    return "seen"


def _labelled(dataset: Dataset, samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples that have a label. There must be some."""
    if kept := labelled(samples):
        return kept
    part = f"The {samples[0].split} split of " if samples[0].split else ""
    raise KSPDError(
        f"{part}{dataset.root} has no labels. Put each class in a sub-folder, or give a table a `label` column."
    )


def _from_two(data: Dataset, split: str | None, other: Dataset) -> tuple[Sequence[Sample], Sequence[Sample]]:
    """Return the queries from `data`, and the gallery from `other`."""
    require_real_classes(other)
    if not split and has_roles(data.samples):
        split = "query"
    queries = only_split(data, split or None).samples
    if split is None:
        queries = data.split("test") or queries

    if has_roles(other.samples):
        gallery = only_split(other, "gallery").samples
    else:
        gallery = other.split("train") or other.samples
    # A query must not find its own file, even if the gallery reaches that through a link.
    query_paths = {sample.path.resolve(): sample.path for sample in queries}
    gallery = [
        replace(sample, path=query_paths.get(sample.path.resolve(), sample.path))
        for sample in _labelled(other, gallery)
    ]
    if not (queries := without_copies(_labelled(data, queries), gallery, data.drop_copies)):
        raise KSPDError(_ALL_COPIES)
    return queries, gallery


def _from_one(listed: Dataset, split: str | None, protocol: str) -> tuple[Sequence[Sample], Sequence[Sample]]:
    """Return the queries and the gallery from `data`. They are one object if they search each other."""
    data, measured_split = fit_to_measure(listed), split or ("test" if listed.split("test") else "val")
    if listed.split(measured_split) and not data.split(measured_split):
        raise KSPDError(_ALL_COPIES)
    chosen = only_split(data, split)
    if protocol == "unseen" and not has_roles(chosen.samples):
        queries = split_by_protocol(chosen, protocol).test
        return queries, queries
    if split:
        measured = _labelled(data, chosen.samples)
    else:
        measured = _labelled(data, data.split("test") or data.split("val") or data.samples)
    if has_roles(measured):  # If only the queries or only the gallery was named, take both.
        measured = _labelled(data, data.split(measured[0].split))
    train = labelled(data.split("train"))
    warn_if_disjoint(measured, train)
    return queries_and_gallery_of(measured, train)


def _images_of_index(
    model: ModelSource, queries: Sequence[Sample]
) -> tuple[list[Sample], dict[Path, np.ndarray]] | None:
    """If MODEL is an index with some of the queries' classes, return its images and vectors."""
    if not isinstance(model, str | os.PathLike) or not (absolute(model) / CATALOGUE).is_file():
        return None
    samples, vectors = BrowsableIndex(model, "cpu").labelled_images()
    if set(classes_of(samples)).isdisjoint(classes_of(queries)):
        warn(f"The index {model} has none of these classes, so only its model is used: the images search each other.")
        return None
    say(f"The queries search the images of {model}. `kspd index evaluate` measures the names that it gives.")
    return samples, vectors


def evaluate(
    model: ModelSource,
    data: DataSource,
    gallery: DataSource = None,
    *,
    protocol: str | None = None,
    rerank: str | None = None,
    split: str | None = None,
    device: str | None = None,
) -> Figures:
    """Measure how well a model retrieves and classifies labelled images.

    Args:
        model: MODEL. The head of a plain backbone, or of an object that has seen no images, is first
            fitted to the gallery without labels. Your object is not changed.
        data: DATA, with labels. If it has splits, the test images are the queries.
        gallery: The DATA that the queries search. The default is the train split of `data`. If
            there is none, they search the images of `model` if that is an index, or else each other.
        protocol: With "seen", the queries search the gallery. With "unseen", the images of the second
            half of the classes search each other. The default is the one that the model was trained with.
        rerank: A re-ranker, as for `Index.query`.
        split: Take the queries from this split, in place of the test split.
        device: "cpu", "cuda", "cuda:N" or "mps". The default is a GPU if there is one.

    Returns:
        A dictionary of `recall@1`, `recall@2`, `recall@4`, `recall@8` and `map@r`, as fractions. It
        has `top1` too if the model's classifier knows these classes. `queries` counts the measured
        images, and `skipped` counts those that could not be read. Its attribute `intervals` has
        each fraction's 95% interval, with the ends `low` and `high`.

    Raises:
        KSPDError: If `model` or `data` cannot be read, or `data` has no labels.

    Example:
        >>> metrics = kr.evaluate("runs/photos", "photos")
        >>> metrics["queries"], 0 <= metrics["recall@1"] <= 1
        (40, True)
    """
    require_reranker(rerank)
    if protocol == "unseen" and gallery is not None:
        raise KSPDError(
            "Under the protocol unseen the images search each other. Leave out either the protocol or the gallery."
        )
    protocol = protocol or _protocol_of(model)
    require_choice("protocol", protocol, PROTOCOLS)
    dataset = read_data(data)
    if gallery is None:
        gallery_dataset = dataset
        queries, searched = _from_one(dataset, split, protocol)
    else:
        require_real_classes(dataset)
        gallery_dataset = read_data(gallery)
        queries, searched = _from_two(dataset, split, gallery_dataset)

    stored_vectors = None
    if searched is queries and protocol == "seen":
        indexed = _images_of_index(model, queries)
        if indexed is not None:
            searched, stored_vectors = indexed

    net = model_for(model, searched)
    if set(net.classes or ()).isdisjoint(classes_of(queries)):  # Otherwise top-1 can still be measured.
        require_several_classes(gallery_dataset, searched)
    runner = Runner.of(net, Processes.launched(device))
    is_stored = not (isinstance(model, nn.Module) or names_backbone(model))
    if net.is_unfitted and is_stored:  # A stored model is measured by the embeddings that it gives.
        warn(UNFITTED)
    elif net.is_unfitted:
        say("The head has seen no images, so a copy of it is fitted to the gallery, without labels.")
        collection = fit_to_collection(runner, searched)
        stored_vectors = collection.embeddings if collection else None
    evaluation = measure(runner, queries, searched, rerank, stored_vectors)

    def describe() -> Figures:
        warn_of_shared_scenes(queries, searched, "queries")
        scenes = scenes_of_queries(evaluation.queries)
        is_unnamed = not any(query.scene for query in queries)
        if searched is queries and is_unnamed and scenes.joined_by and 2 * scenes.count < len(queries):
            warn(
                "The queries search each other, so they find the other shots of their own scenes, and the figures "
                "are too good. Give a gallery of other scenes, or a table with a `scene` column."
            )
        return figures_of(
            [evaluation], "queries", scenes.numbers, f", against {len(evaluation.gallery):,} gallery images"
        )

    return runner.processes.from_main(describe)
