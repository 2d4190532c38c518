"""Predicts images that the head has not learned from, for a run's figures and for the calibration of its indexes.

A run that takes no gradient steps is cross-validated, and learns from all its images. Any other has validation images.
In both, a few heads are also fitted without whole classes, which then stand in for unknown ones.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from .._data import Sample, Splits, ViewCount, classes_of, deal_folds, scene_numbers, views_of
from .._embedding import Fold, LabelledFolds, Runner
from .._models import fingerprint
from .._search import Evaluation, embed_once, evaluation_of
from .evidence import Evidence, HeldOut, Images

MOST_CROSS_VALIDATED = 16_384  # Of more images, a tenth gives as good a figure, and the model hardly misses it.
_FOLDS, _FOLDS_OF_FEW, _FEW_IMAGES = 5, 10, 512
_CLASS_GROUPS, _GROUPS_TRIED = 5, 2  # The classes are dealt to groups, and a head is fitted without each of a few.
_IMAGES_FOR_NEW_CLASSES = 2048


class Fitting(NamedTuple):
    """How the head was fitted: the arguments of `views_of`, and those of `fit_to_classes`."""

    flips: Sequence[bool]
    synthetic: ViewCount
    whitening: float
    unseen: bool


class _Labelled(NamedTuple):
    """Images, with a head that can be fitted again without any of them."""

    images: Images
    classes: list[str]
    targets: np.ndarray
    heads: LabelledFolds

    @classmethod
    def read(cls, runner: Runner, samples: Sequence[Sample], fitting: Fitting) -> "_Labelled":
        images = Images.of(samples, scene_numbers(samples))
        classes, targets = np.unique(images.labels, return_inverse=True)
        views, owners = views_of(samples, fitting.flips, fitting.synthetic)
        heads = LabelledFolds.read(runner, views, owners, targets, fitting.whitening, fitting.unseen)
        return cls(images, classes.tolist(), targets, heads)

    def stand_ins(self, asked: Sequence[np.ndarray]) -> Iterator[Evidence]:
        """Fit a head for each mask of `asked`, without those images and without a group of the classes."""
        groups = np.random.default_rng(0).permutation(len(self.classes))[self.targets] % _CLASS_GROUPS
        for group, is_asked in enumerate(asked):
            is_new = groups == group
            learned = set(self.images.labels[~is_new & ~is_asked])
            if is_new.any() and len(learned) > 1:
                vectors = self.heads.without(is_new | is_asked).vectors
                yield self.images.asked(vectors, is_new, ~is_new & ~is_asked, learned).as_unknown()


def _evaluation(samples: Sequence[Sample], fold: Fold, is_asked: np.ndarray, classes: list[str] | None) -> Evaluation:
    queries, gallery = (list(compress(samples, mask)) for mask in (is_asked, ~is_asked))
    predicted = [classes[number] for number in fold.predicted[is_asked]] if classes else None
    return evaluation_of(queries, fold.vectors[is_asked], gallery, fold.vectors[~is_asked], predicted)


def cross_validate(runner: Runner, samples: Sequence[Sample], fitting: Fitting) -> list[Evaluation]:
    """Set the model's `held_out`, and return an evaluation for each fold. There is none if no class has two scenes."""
    if len(classes_of(samples)) == len(samples):
        runner.model.held_out = None
        return []
    model, labelled = runner.model, _Labelled.read(runner, samples, fitting)
    images = labelled.images

    def predict() -> tuple[bytes | None, list[Evaluation]]:
        folds = deal_folds(labelled.targets, images.scenes, _FOLDS_OF_FEW if len(samples) <= _FEW_IMAGES else _FOLDS)
        folds[~labelled.heads.is_read] = -1
        asked = [folds == fold for fold in np.unique(folds[folds >= 0])]
        asked = [is_asked for is_asked in asked if len(set(labelled.targets[~is_asked])) > 1]
        evaluations, parts = [], []
        for is_asked in asked:
            fold = labelled.heads.without(is_asked)
            parts.append(images.asked(fold.vectors, is_asked, ~is_asked, labelled.classes))
            evaluations.append(_evaluation(samples, fold, is_asked, labelled.classes if model.num_classes else None))
        parts += labelled.stand_ins(asked[:_GROUPS_TRIED])
        return HeldOut.of(fingerprint(model), images, parts).as_bytes() if parts else None, evaluations

    model.held_out, evaluations = runner.processes.from_main(predict)
    return evaluations


def _some_classes(samples: Sequence[Sample], is_asked: np.ndarray) -> np.ndarray:
    """Return the positions of a bounded sample of the images: the asked ones first, of up to 64 classes."""
    rng = np.random.default_rng(0)
    classes = classes_of(samples)
    chosen = {
        classes[i]
        for i in rng.permutation(len(classes))[: max(64, _IMAGES_FOR_NEW_CLASSES * len(classes) // len(samples))]
    }
    positions = rng.permutation(np.flatnonzero([sample.label in chosen for sample in samples]))
    asked = positions[is_asked[positions]][: _IMAGES_FOR_NEW_CLASSES // 4]
    return np.sort(np.concatenate([asked, positions[~is_asked[positions]]])[:_IMAGES_FOR_NEW_CLASSES])


def validate(runner: Runner, splits: Splits, fitting: Fitting) -> None:
    """Set the model's `held_out` from the validation images, if any is of a class that it has learned."""
    model, learned = runner.model, set(classes_of(splits.train))
    if not (val := [sample for sample in splits.val if sample.label in learned]):
        return
    embedded = embed_once(runner, [*splits.train, *val], with_maps=False)
    samples, rows = embedded.among([*splits.train, *val])
    val_paths = {sample.path for sample in val}
    is_asked = np.array([sample.path in val_paths for sample in samples])
    images = Images.of(samples, scene_numbers(samples))
    parts = [images.asked(embedded.vectors_at(rows), is_asked, ~is_asked, learned)]
    if model.neck.projection is not None and not model.joins_orders:
        chosen = _some_classes(samples, is_asked)
        labelled = _Labelled.read(runner, [samples[i] for i in chosen], fitting._replace(flips=[False], synthetic=0))
        parts += labelled.stand_ins([is_asked[chosen]] * _CLASS_GROUPS)
    model.held_out = HeldOut.of(fingerprint(model), images, parts).as_bytes()
