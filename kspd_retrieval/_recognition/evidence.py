"""What became of labelled images when they were held out. A calibration is fitted to it, and measured on it."""

import io
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np

from .._data import Sample, in_background
from .._errors import require_format
from .._files import digest_of
from .rules import Rule
from .scores import Classifier, ClassSums, Shortlist

FORMAT_VERSION = 1
KEPT_CLASSES = 24  # More than a shortlist, since some may not be in the index.
MOST_QUERIES = 4096
_SCORES_AT_ONCE = 2**22
_TEXT_FIELDS = ("labels", "truths")


@dataclass(frozen=True)
class Evidence:
    """A row for each query. The first six arrays are (queries, KEPT_CLASSES), and the others (queries,).

    Attributes:
        labels, cosines: The query's nearest classes, and its cosines with their means. A missing one has -inf.
        support: What keypoints say for those classes, from 0 to 1. It is 0 where they were not compared.
        sizes, is_learned: Those classes' numbers of images, and whether the model learned them.
        is_asked_for: Whether the class has queries of its own beside this one. A class that has none is only ever
            wrong, which says nothing of what its kind deserves.
        truths: The query's own class, or None if that is not among the classes.
        scenes: The query's scene, as a number.
        digests: The digest of the query's file, or "" if that is not known.
        weights: How much the query counts in what is measured. With 0 it only helps to fit the biases.
        stands_in: Whether its class was taken away, so that it stands in for a query of an unknown class.
    """

    labels: np.ndarray
    cosines: np.ndarray
    support: np.ndarray
    sizes: np.ndarray
    is_learned: np.ndarray
    is_asked_for: np.ndarray
    truths: np.ndarray
    scenes: np.ndarray
    digests: np.ndarray
    weights: np.ndarray
    stands_in: np.ndarray

    @classmethod
    def of(cls, shortlist: Shortlist, queries: "Images", learned: Collection[str | None]) -> Self:
        """Describe queries whose `shortlist` has plain cosines, and whose labels are their truths."""
        labels, cosines, count = shortlist.labels, shortlist.scores.astype(np.float32), len(queries.labels)
        cells = np.zeros_like(cosines), shortlist.sizes, _among(labels, learned), _among(labels, queries.labels)
        return cls(labels, cosines, *cells, *queries, np.ones(count), np.zeros(count, bool))

    @classmethod
    def nothing(cls) -> Self:
        cells, rows = np.empty((0, KEPT_CLASSES)), np.empty(0)
        return cls.of(Shortlist(cells.astype(object), cells, cells, rows, rows), Images.of([], rows.astype(int)), ())

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(part._arrays.values() for part in parts), strict=True)))

    @property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return len(self.truths)

    @property
    def is_known(self) -> np.ndarray:
        return self.truths.astype(bool)

    @property
    def is_asked(self) -> np.ndarray:
        """Whether each row is a real query that is measured."""
        return (self.weights > 0) & ~self.stands_in

    def at(self, rows: Any) -> Self:
        return type(self)(*(array[rows] for array in self._arrays.values()))

    def only(self, is_kept: np.ndarray) -> Self:
        """Drop the classes in the cells where the mask is false."""
        return replace(self, cosines=np.where(is_kept, self.cosines, -np.inf))

    def among(self, labels: Collection[str | None]) -> Self:
        return self.only(_among(self.labels, labels))

    def unmeasured(self) -> Self:
        return replace(self, weights=np.zeros(len(self)))

    def as_unknown(self) -> Self:
        """Return the same queries, as if the class of each were missing."""
        others = self.only(self.labels != self.truths[:, None])
        return replace(others, truths=np.full(len(self), None, object), stands_in=np.ones(len(self), bool))

    def renamed(self, present: Mapping[str | None, str]) -> Self:
        """Replace former labels. Of two classes that were merged, the nearer stands for both."""
        if not present:
            return self
        rename = np.frompyfunc(lambda label: present.get(label, label), 1, 1)
        renamed = replace(self, labels=rename(self.labels), truths=rename(self.truths))
        is_repeated = np.tril(renamed.labels[:, :, None] == renamed.labels[:, None, :], -1).any(2)
        return renamed.only(~is_repeated)


def _among(labels: np.ndarray, wanted: Collection[str | None]) -> np.ndarray:
    return np.fromiter(map(set(wanted).__contains__, labels.flat), bool, labels.size).reshape(labels.shape)


class Images(NamedTuple):
    """Labelled images, of which some are to be held out. `labels` holds objects, and `scenes` numbers."""

    labels: np.ndarray
    scenes: np.ndarray
    digests: np.ndarray

    @classmethod
    def of(cls, samples: Sequence[Sample], scenes: np.ndarray) -> Self:
        digests = [digest or "" for digest in in_background(digest_of, [sample.path for sample in samples])]
        return cls(np.array([sample.label for sample in samples], object), scenes, np.array(digests, str))

    def asked(
        self, vectors: np.ndarray, is_asked: np.ndarray, is_stored: np.ndarray, learned: Collection[str | None]
    ) -> Evidence:
        """Ask for some of the images, among the classes of those that are stored."""
        stored = [label if stored else None for label, stored in zip(self.labels, is_stored, strict=True)]
        sums = ClassSums.of(stored, vectors)
        # The asked images count too, or a class that has lost a scene would give itself away by its size.
        sizes = Counter(self.labels.tolist())
        classifier = Classifier(replace(sums, counts=np.array([sizes[label] for label in sums.labels], int)), Rule())
        queries, labels = vectors[is_asked], self.labels[is_asked]
        batches = np.array_split(queries, 1 + len(queries) * len(sums.labels) // _SCORES_AT_ONCE)
        shortlist = Shortlist.joined([classifier.shortlist(classifier.scores(b), KEPT_CLASSES) for b in batches])
        truths = labels.copy()
        truths[~_among(labels, sums.labels)] = None
        return Evidence.of(shortlist, Images(truths, self.scenes[is_asked], self.digests[is_asked]), learned)


@dataclass(frozen=True)
class HeldOut:
    """The evidence that a model brings along, as the file `held_out.npz`.

    Attributes:
        fingerprint: That of the model. Any other model, such as one that was trained further, must not use it.
        class_sizes: How many images of each class the model was fitted to or validated on.
    """

    fingerprint: str
    class_sizes: Mapping[str, int]
    evidence: Evidence

    @classmethod
    def of(cls, fingerprint: str, images: Images, parts: Sequence[Evidence]) -> Self:
        """Keep a sample of the evidence. If no class was held out whole, the queries stand in for unknown ones."""
        evidence = Evidence.joined(parts)
        evidence = evidence.at(evidence.is_known | evidence.stands_in)
        if not evidence.stands_in.any():
            evidence = Evidence.joined([evidence, evidence.at(evidence.is_asked).as_unknown()])
        kept = np.sort(np.random.default_rng(0).permutation(len(evidence))[: 2 * MOST_QUERIES])
        return cls(fingerprint, Counter(images.labels.tolist()), evidence.at(kept))

    def renamed(self, present: Mapping[str | None, str]) -> Self:
        sizes = Counter[str]()
        for label, size in self.class_sizes.items():
            sizes[present.get(label, label)] += size
        return replace(self, class_sizes=sizes, evidence=self.evidence.renamed(present))

    def as_bytes(self) -> bytes:
        number_of = {None: -1} | {label: number for number, label in enumerate(self.class_sizes)}
        arrays: dict[str, Any] = self.evidence._arrays
        arrays |= {name: np.vectorize(number_of.__getitem__, [np.int32])(arrays[name]) for name in _TEXT_FIELDS}
        arrays |= {"classes": list(self.class_sizes), "class_sizes": list(self.class_sizes.values())}
        np.savez_compressed(file := io.BytesIO(), format_version=FORMAT_VERSION, fingerprint=self.fingerprint, **arrays)
        return file.getvalue()

    @classmethod
    def parse(cls, content: bytes) -> Self:
        with np.load(io.BytesIO(content)) as stored:
            require_format("The model's held_out.npz", int(stored["format_version"]), FORMAT_VERSION)
            classes = np.array([*stored["classes"].tolist(), None], object)
            arrays = {field.name: stored[field.name] for field in fields(Evidence)}
            arrays |= {name: classes[arrays[name]] for name in _TEXT_FIELDS}
            sizes = dict(zip(classes[:-1], stored["class_sizes"].tolist(), strict=True))
            return cls(str(stored["fingerprint"]), sizes, Evidence(**arrays))
