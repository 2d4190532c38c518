"""Decides which images are used for training, for validation and for testing.

Under the protocol `seen`, a model is tested on new images of the classes that it was trained on.
Under `unseen`, it is tested on other classes.
"""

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
    """Return whether DATA marks any of these images as a query or as part of the gallery."""
    return any(sample.role for sample in samples)


def queries_and_gallery_of(
    measured: Sequence[Sample], train: Sequence[Sample]
) -> tuple[Sequence[Sample], Sequence[Sample]]:
    """Return the queries and the gallery with which to evaluate the `measured` images.

    If DATA gives the images roles, those decide. Otherwise every measured image is a query, and
    the gallery is the train split. If that has none of their classes, they search each other.
    """
    if not has_roles(measured):
        if _share_a_class(measured, train):
            return measured, train
        return measured, measured
    queries = [sample for sample in measured if sample.role in ("query", "both")]
    gallery = [sample for sample in measured if sample.role in ("gallery", "both")]
    if not (queries and gallery):
        raise KSPDError(
            f"DATA has {len(queries):,} queries and {len(gallery):,} gallery images. It needs at least one of each."
        )
    return queries, gallery


def warn_if_disjoint(queries: Sequence[Sample], train: Sequence[Sample]) -> None:
    """Warn if the queries share no class with the train split, which suggests misspelt labels."""
    if queries and train and not has_roles(queries) and not _share_a_class(queries, train):
        warn(
            "The measured images share no class with the train split "
            f"({queries[0].label!r} is not {train[0].label!r}), so they search each other. "
            "Spell the classes the same way in both, or use the protocol unseen."
        )


def split_by_protocol(dataset: Dataset, protocol: str) -> Splits:
    """Divide the labelled images of a dataset into train, val and test.

    `seen` keeps the dataset's splits, and trains on any image that has no split.

    `unseen` joins the splits, trains on the first half of the classes, and tests on the rest. It
    keeps the splits of a dataset that is already divided by class: one whose train and test splits
    share no class, as in Stanford Online Products, or one with queries and a gallery.
    """
    require_choice("protocol", protocol, PROTOCOLS)
    samples = labelled(dataset.samples)
    if not samples:
        raise KSPDError(
            f"{dataset.root} has no labels. Put each class in a sub-folder, or add a `label` column to the table."
        )
    dataset = replace(dataset, samples=samples)
    given = Splits(
        train=dataset.split("train") + dataset.split(None),
        val=dataset.split("val"),
        test=dataset.split("test"),
    )
    for measured in (given.val, given.test):
        if has_roles(measured):
            # This raises if a role is missing, which should not wait until the end of a run.
            queries_and_gallery_of(measured, [])
    if protocol == "seen":
        warn_if_disjoint(given.test, given.train)
        return given
    is_split_by_class = given.train and given.test and not _share_a_class(given.test, given.train)
    if has_roles(samples) or is_split_by_class:
        return given
    first_half = set(dataset.classes[: len(dataset.classes) // 2])
    return Splits(
        train=[sample for sample in samples if sample.label in first_half],
        val=[],
        test=[sample for sample in samples if sample.label not in first_half],
    )
