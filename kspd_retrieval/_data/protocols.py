"""Which images train, which validate and which are measured."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .._console import warn
from .._errors import KSPDError, require_choice
from .sample import Dataset, Sample, classes_of, labelled

PROTOCOLS = ("seen", "unseen")


@dataclass(frozen=True)
class Splits:
    train: Sequence[Sample]
    val: Sequence[Sample]
    test: Sequence[Sample]

    @property
    def parts(self) -> tuple[Sequence[Sample], ...]:
        return self.train, self.val, self.test


def _share_a_class(queries: Sequence[Sample], train: Sequence[Sample]) -> bool:
    return not set(classes_of(queries)).isdisjoint(classes_of(train))


def has_roles(samples: Sequence[Sample]) -> bool:
    return any(sample.role for sample in samples)


def queries_and_gallery_of(
    measured: Sequence[Sample], train: Sequence[Sample]
) -> tuple[Sequence[Sample], Sequence[Sample]]:
    """As DATA says, if it does. Otherwise they search the train split, or each other if that lacks their classes."""
    if not has_roles(measured):
        return measured, train if _share_a_class(measured, train) else measured
    queries, gallery = ([s for s in measured if s.role in (role, "both")] for role in ("query", "gallery"))
    if not (queries and gallery):
        raise KSPDError(f"DATA has {len(queries):,} queries and {len(gallery):,} gallery images. Give it some of each.")
    return queries, gallery


def warn_if_disjoint(queries: Sequence[Sample], train: Sequence[Sample]) -> None:
    if queries and train and not has_roles(queries) and not _share_a_class(queries, train):
        warn(
            f"The measured images share no class with the train split ({queries[0].label!r} is not {train[0].label!r}),"
            " so they search each other. Spell the classes alike, or use the protocol unseen."
        )


def split_by_protocol(dataset: Dataset, protocol: str) -> Splits:
    """`seen` keeps the data's splits. `unseen` joins them, and tests on the second half of the classes.

    Data whose train and test splits share no class, as in Stanford Online Products, is already split so.
    So is data with queries and a gallery.
    """
    require_choice("protocol", protocol, PROTOCOLS)
    samples = labelled(dataset.samples)
    if not samples:
        raise KSPDError(
            f"{dataset.root} has no labels. Put each class in a sub-folder, or give a table a `label` column."
        )
    dataset = replace(dataset, samples=samples)
    given = Splits(dataset.split("train") + dataset.split(None), dataset.split("val"), dataset.split("test"))
    for measured in filter(has_roles, (given.val, given.test)):
        queries_and_gallery_of(measured, [])  # A mistake in them must not wait for the end of a run.
    if protocol == "seen":
        warn_if_disjoint(given.test, given.train)
        return given
    if has_roles(samples) or (given.train and given.test and not _share_a_class(given.test, given.train)):
        return given
    first_half = set(dataset.classes[: len(dataset.classes) // 2])
    return Splits(
        train=[sample for sample in samples if sample.label in first_half],
        val=[],
        test=[sample for sample in samples if sample.label not in first_half],
    )


def hold_out(splits: Splits, protocol: str, fraction: float, seed: int) -> Splits:
    """Move a seeded part of the training images to validation, unless the data brought its own.

    Under `seen` each class gives its share, and keeps two images. Under `unseen` whole classes go.
    """
    if splits.val or not fraction:
        return splits
    rng = random.Random(seed)
    by_class = defaultdict(list)
    for sample in splits.train:
        by_class[sample.label].append(sample.path)
    held = set()
    if protocol == "unseen":
        count = min(max(2, round(fraction * len(by_class))), len(by_class) - 2)
        if count >= 2:  # One class alone cannot be confused with anything.
            held = {path for paths in rng.sample(list(by_class.values()), count) for path in paths}
    else:
        for paths in by_class.values():
            share = int(fraction * len(paths) + rng.random())  # Rounded at random, so small classes give too.
            held.update(rng.sample(paths, max(0, min(share, len(paths) - 2))))
    return Splits(
        train=[sample for sample in splits.train if sample.path not in held],
        val=[sample for sample in splits.train if sample.path in held],
        test=splits.test,
    )
