"""Fits the head of an index that was given a plain backbone, and tells when an index has outgrown its head."""

import hashlib
import json
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from .._console import say
from .._data import (
    MOST_CLASSES_VIEWED,
    Sample,
    are_a_catalogue,
    are_real_classes,
    classes_of,
    find_scenes,
    in_scenes,
    numbered,
)
from .._distributed import Processes
from .._embedding import MAX_SAMPLE, Runner, fit_to_collection, sample_of_classes, some_of, unreadable
from .._models import ImageSize, PooledNet
from .._recognition import MOST_CROSS_VALIDATED, HeldOut, chosen_and_fitted
from .model import learned_classes
from .own_queries import hold_out_from
from .records import Record, tag
from .store import Store

REFITS_UP_TO = 2048  # Images. Fitting to this many takes a few minutes on a CPU.
HELD_BACK, FORMER_FIT = "held back", "former fit"
_LEAST_GROWTH = 32
_ENOUGH_LABELLED = 256  # Fewer must be at least half of the images.


def _tag(path: Path) -> str:
    """It stays the same when the photographs are moved."""
    return hashlib.sha256(json.dumps(path.parts[-3:]).encode()).hexdigest()[:12]


def _held_back(store: Store) -> set[str]:
    return set(json.loads(store.documents("index", [HELD_BACK]).get(HELD_BACK) or b"[]"))


def hold_back(store: Store, samples: Sequence[Sample]) -> None:
    """Remember which of these images are of a split to measure on, since their records do not say."""
    tags = {_tag(sample.path) for sample in samples if sample.split not in ("train", None)}
    if tags and not tags <= (known := _held_back(store)):
        store.put_documents("index", {HELD_BACK: json.dumps(sorted(known | tags)).encode()})


def with_splits(store: Store, samples: Sequence[Sample]) -> list[Sample]:
    tags = _held_back(store)
    return [replace(sample, split="test") if tags and _tag(sample.path) in tags else sample for sample in samples]


def _teachers(samples: Sequence[Sample], processes: Processes) -> list[Sample]:
    """Return the images whose labels the head should learn, or none if it is better fitted without labels."""
    # A head that had learned a test split would make every later measurement on it too good.
    training = [sample for sample in samples if sample.split in ("train", None)] or samples
    labelled = [sample for sample in training if sample.label is not None]
    if len(labelled) > MOST_CROSS_VALIDATED:
        kept = sample_of_classes(numbered(sample.label for sample in labelled), MOST_CROSS_VALIDATED)
        labelled = [labelled[i] for i in np.sort(kept)]
    sizes = Counter(sample.label for sample in labelled)
    if is_small := are_a_catalogue(training):  # A lone image teaches nothing without views, and those have a budget.
        lone = {label for label, size in sizes.items() if size == 1}
        lone -= set(some_of(sorted(lone, key=str), MOST_CLASSES_VIEWED))
        labelled = [sample for sample in labelled if sample.label not in lone]
    damaged = unreadable(labelled, processes, warns=False)
    labelled = [sample for sample in labelled if sample.path not in damaged]
    classes = classes_of(labelled)
    is_enough = is_small or len(labelled) >= min(_ENOUGH_LABELLED, len(training) / 2)
    return labelled if is_enough and are_real_classes(classes) else []


class Fit(NamedTuple):
    """The request to fit a head on `backbone` to `samples`. `image_size` is the one that the user gave, if any."""

    backbone: str
    image_size: ImageSize | None
    samples: Sequence[Sample]

    def run(self, unfitted: PooledNet, processes: Processes) -> tuple[PooledNet, Mapping[Path, np.ndarray]]:
        """Return the fitted model, and the embeddings that the fit has already given."""
        if teachers := _teachers(self.samples, processes):
            say(f"Fitting a head on {self.backbone} to {len(teachers):,} labelled images.")
            teachers = in_scenes(teachers, find_scenes(teachers, processes).numbers.tolist())
            return chosen_and_fitted(self.backbone, teachers, self.image_size, processes)
        collection = fit_to_collection(Runner.of(unfitted, processes), self.samples)
        if collection and len(self.samples) <= MAX_SAMPLE:  # Of more, most images are new to the head.
            processes.from_main(hold_out_from, collection, unfitted)
        return unfitted, collection.embeddings if collection else {}


class Fitted(NamedTuple):
    """What an index records of its head.

    Attributes:
        images: How many images the index began with under this head, or the head was fitted to if those are more.
        unlearned: How many of the index's were of classes that the head did not learn.
        backbone, image_size: Those of the `Fit`, if the index fitted the head itself.
    """

    images: int
    unlearned: int = 0
    backbone: str | None = None
    image_size: ImageSize | None = None

    @classmethod
    def of(cls, model: PooledNet, samples: Sequence[Sample], fit: Fit | None) -> Self | None:
        """Return None for a model that does not say how many images it was fitted to."""
        if fit:
            sizes = Counter(sample.label for sample in samples)
            return cls(len(samples), _outside(sizes, {None, *(model.classes or ())}), fit.backbone, fit.image_size)
        if model.held_out:
            return cls(max(len(samples), sum(HeldOut.parse(model.held_out).class_sizes.values())))
        return None

    def from_now_on(self, store: Store, model: PooledNet) -> Self:
        """Count growth from the index's present size, so that a head that it returns to is not at once replaced."""
        return self._replace(images=store.count(), unlearned=_outside(store.class_sizes(), {*(model.classes or ())}))

    def again(self, model: PooledNet, samples: Sequence[Sample]) -> "Fitted | None":
        """Return the record of the same kind of fit, to other images."""
        return Fitted.of(model, samples, Fit(str(self.backbone), self.image_size, samples))

    @classmethod
    def read(cls, store: Store, name: str = "fitted") -> Self | None:
        document = store.documents("index", [name]).get(name)
        return cls(**json.loads(document)) if document else None

    def as_document(self) -> bytes:
        return json.dumps(self._asdict()).encode()


@dataclass(frozen=True)
class Seen:
    """The images that a model may have learned from: those that the index held when it got the model."""

    tags: frozenset[int]

    @staticmethod
    def _tag(record: Record) -> int:
        return tag("seen", record.digest or record.id)

    @staticmethod
    def name_for(model: str) -> str:
        return f"seen by {model}"

    @classmethod
    def of(cls, records: Iterable[Record]) -> Self:
        return cls(frozenset(map(cls._tag, records)))

    @classmethod
    def read(cls, store: Store, model: str | None = None) -> Self | None:
        name = cls.name_for(model or store.state.settings.model)
        document = store.documents("index", [name]).get(name)
        return None if document is None else cls(frozenset(np.frombuffer(document, "<i8").tolist()))

    def as_document(self) -> bytes:
        return np.array(sorted(self.tags), "<i8").tobytes()

    def __contains__(self, record: Record) -> bool:
        return self._tag(record) in self.tags


def _outside(sizes: Mapping[str | None, int] | Mapping[str, int], learned: set[str | None]) -> int:
    return sum(size for label, size in sizes.items() if label not in learned)


def due_refit(store: Store) -> Fitted | None:
    """Return the record of the head, if the index should now fit it again by itself.

    That is once it has grown by a quarter. An image of a class that the head has not learned counts twice. An index
    without a folder never does, since its other users would be left with the wrong model.
    """
    fitted, count = Fitted.read(store), store.count()
    if not (fitted and fitted.backbone and store.folder and count <= REFITS_UP_TO):
        return None
    grown, unlearned = count - fitted.images, _outside(store.class_sizes(), learned_classes(store)) - fitted.unlearned
    is_due = max(grown, unlearned) >= _LEAST_GROWTH and max(0, grown) + max(0, unlearned) >= fitted.images / 4
    return fitted if is_due else None


def advice_on(store: Store) -> str | None:
    """Return what to run, if the index has doubled and its head was fitted to fewer images than a fit can use."""
    fitted = Fitted.read(store)
    if not fitted or fitted.images >= MAX_SAMPLE or store.count() < 2 * fitted.images + _LEAST_GROWTH:
        return None
    command = ["kspd", "index", "rebuild", store.name, "--model", fitted.backbone or "RUN"]
    if size := fitted.image_size:
        command += ["--image-size", str(size) if isinstance(size, int) else "x".join(map(str, size))]
    steps = "run" if fitted.backbone else "train a model on them all with `kspd train`, and then run"
    return (
        f"The index has outgrown the {fitted.images:,} images that its head was made for. "
        f"For better answers, {steps} `{shlex.join(command)}`."
    )
