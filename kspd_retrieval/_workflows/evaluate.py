"""Measuring a stored model."""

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
    only_split,
    queries_and_gallery_of,
    read_data,
    require_real_classes,
    require_several_classes,
    split_by_protocol,
    warn_if_disjoint,
    without_copies,
)
from .._distributed import Processes
from .._embedding import Runner
from .._errors import KSPDError, require_choice
from .._files import absolute
from .._index import FolderStore, stored_images
from .._models import CATALOGUE, ModelSource, best_model
from .._search import measure, require_reranker
from .run_folder import RECIPE


def _protocol_of(model: ModelSource) -> str:
    """The protocol of the run that `model` names, or that it lies in."""
    if not isinstance(model, nn.Module):
        folder = absolute(str(model).removeprefix("local-dir:"))
        file = (folder.parent if folder.name == "model" else folder) / RECIPE
        if file.is_file():
            try:
                return tomllib.loads(file.read_text(encoding="utf-8-sig"))["data"]["protocol"]
            except (ValueError, KeyError) as error:
                raise KSPDError(f"{file} names no protocol ({error}). Give one with --protocol.") from None
    return "seen"


def _labelled(dataset: Dataset, samples: Sequence[Sample]) -> list[Sample]:
    if not (kept := labelled(samples)):
        part = f"The {samples[0].split} split of " if samples[0].split else ""
        raise KSPDError(
            f"{part}{dataset.root} has no labels. Put each class in a sub-folder, or give a table a `label` column."
        )
    return kept


def _against(whole: Dataset, split: str | None, held: Dataset) -> tuple[Sequence[Sample], Sequence[Sample]]:
    """The queries of one DATA, and the gallery of another."""
    require_real_classes(held)
    queries = only_split(whole, split or ("query" if has_roles(whole.samples) else None)).samples
    if split is None and not has_roles(queries):
        queries = whole.split("test") or queries
    others = only_split(held, "gallery").samples if has_roles(held.samples) else held.split("train") or held.samples
    # A query must know its own file, also where the gallery reaches it through a link.
    own = {sample.path.resolve(): sample.path for sample in queries}
    searched = [replace(s, path=own.get(s.path.resolve(), s.path)) for s in _labelled(held, others)]
    return without_copies(_labelled(whole, queries), searched, whole.drop_copies), searched


def _within(whole: Dataset, split: str | None, protocol: str) -> tuple[Sequence[Sample], Sequence[Sample]]:
    chosen = only_split(whole, split)
    if protocol == "unseen" and not has_roles(chosen.samples):
        queries = split_by_protocol(chosen, protocol).test
        return queries, queries
    measured = _labelled(whole, chosen.samples if split else whole.split("test") or whole.split("val") or whole.samples)
    if has_roles(measured):  # Whichever role was named, its split has the other.
        measured = _labelled(whole, whole.split(measured[0].split))
    train = labelled(whole.split("train"))
    warn_if_disjoint(measured, train)
    return queries_and_gallery_of(measured, train)


def _images_of_index(
    model: ModelSource, queries: Sequence[Sample]
) -> tuple[list[Sample], dict[Path, np.ndarray]] | None:
    """Its labelled images and their vectors, if MODEL is an index that has some of the queries' classes."""
    if isinstance(model, nn.Module) or not (absolute(model) / CATALOGUE).is_file():
        return None
    samples, vectors = FolderStore(absolute(model), "cpu").read(stored_images)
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
) -> dict[str, float]:
    """`recall@1`, `recall@2`, `recall@4`, `recall@8` and `map@r`, and `top1` where the model knows the classes.

    They are fractions. `queries` counts the images that were ranked, and `skipped` those that could not be read.

    Args:
        model: See `load_model`.
        data: A folder, a table, a `Data`, or a dataset as `train` takes it.
        gallery: What DATA's images search. Without it the protocol decides.
        protocol: "seen" reads the test split against the train split, and DATA with no splits against itself,
            or against the images of `model` if that is an index.
            "unseen" ranks the second half of the classes against each other. The default is the run's own.
        rerank: See `Index.query`.
        split: The queries' split, in place of the test split.
    """
    require_reranker(rerank)
    if protocol == "unseen" and gallery is not None:
        raise KSPDError("Under the protocol unseen the images search each other. Leave out it or the gallery.")
    protocol = protocol or _protocol_of(model)
    require_choice("protocol", protocol, PROTOCOLS)
    whole = searched = read_data(data)
    if gallery is None:
        queries, held = _within(fit_to_measure(whole), split, protocol)
    else:
        require_real_classes(whole)
        queries, held = _against(whole, split, searched := read_data(gallery))
    stored = None
    if held is queries and protocol == "seen":
        held, stored = _images_of_index(model, queries) or (held, None)
    net = best_model(model)
    if set(net.classes or ()).isdisjoint(classes_of(queries)):  # Otherwise top-1 can still be measured.
        require_several_classes(searched, held)
    return measure(Runner.of(net, Processes.launched(device)), queries, held, rerank, stored).metrics
