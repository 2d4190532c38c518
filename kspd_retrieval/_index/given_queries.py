"""Keeps the held-out images that an index was calibrated on, to calibrate again after a change or a new model."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from .._data import Sample, View, find_scenes, in_background, read_image
from .._embedding import Runner
from .._errors import KSPDError
from .._files import box_of, digest_of
from .._recognition import FEWEST_IMAGES, KEPT_CLASSES, NEIGHBOURS, Calibration, Evidence, Rule
from .naming import Namer
from .own_queries import centre_of
from .records import Filter
from .store import Store, batches

DOCUMENT = "calibration images"
# A larger file is kept as a JPEG whose shorter side has at most this many pixels.
_KEPT_WHOLE_UP_TO = 2**17
_SIDE = 512


def _copy_of(path: Path) -> bytes | None:
    """Return the copy of an image to keep, or None if it cannot be read."""
    try:
        if not box_of(path) and path.stat().st_size <= _KEPT_WHOLE_UP_TO:
            return path.read_bytes()
        image = read_image(path, min_side=_SIDE)
    except (KSPDError, OSError):
        return None
    longer_side = _SIDE * max(image.size) // min(image.size)
    image.thumbnail((longer_side, longer_side))
    image.save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def evidence_of(
    store: Store, vectors: np.ndarray, labels: np.ndarray, scenes: np.ndarray, centre: np.ndarray | None
) -> Evidence:
    """Ask for labelled images. If the index has all their classes, they also stand in for unknown ones."""
    namer, sizes = Namer(store, Rule(centre=centre)), store.class_sizes()
    shortlist = namer.shortlist(
        store, vectors, store.search(vectors, NEIGHBOURS, Filter()).nearest, length=KEPT_CLASSES
    )
    truths = np.array([label if label in sizes else None for label in labels], object)
    asked = Evidence.of(shortlist, truths, scenes, namer.learned)
    return Evidence.joined([asked, asked.as_unknown()]) if asked.is_known.all() else asked


@dataclass(frozen=True)
class GivenQueries:
    """Labelled images that are not in the index. Each array has a row for each.

    Attributes:
        origin: The name of their DATA.
        digests: Of their files, or empty. The copy of each is the document of that name, of the kind "calibration".
    """

    origin: str
    labels: np.ndarray
    scenes: np.ndarray
    digests: np.ndarray
    vectors: np.ndarray

    @classmethod
    def of(cls, origin: str, samples: Sequence[Sample], vectors: np.ndarray) -> Self:
        digests = [digest or "" for digest in in_background(digest_of, [sample.path for sample in samples])]
        labels = np.array([sample.label for sample in samples])
        return cls(origin, labels, find_scenes(samples).numbers, np.array(digests), vectors)

    @classmethod
    def read(cls, store: Store) -> Self | None:
        if not (document := store.documents("index", [DOCUMENT]).get(DOCUMENT)):
            return None
        with np.load(io.BytesIO(document)) as stored:
            return cls(str(stored["origin"]), stored["labels"], stored["scenes"], stored["digests"], stored["vectors"])

    @property
    def pictures(self) -> set[str]:
        return set(self.digests.tolist()) - {""}

    def as_document(self) -> bytes:
        np.savez(file := io.BytesIO(), **vars(self))
        return file.getvalue()

    def at(self, rows: Sequence[int] | np.ndarray) -> Self:
        return type(self)(self.origin, self.labels[rows], self.scenes[rows], self.digests[rows], self.vectors[rows])

    def embedded_again(self, store: Store, runner: Runner) -> Self:
        """Embed the copies that `store` has. An image without one is left out."""
        rows, vectors = [], [np.empty((0, runner.model.embedding_size), np.float32)]
        for batch in batches(range(len(self.labels)), 256):
            pictures = store.documents("calibration", set(self.digests[batch].tolist()))
            if copied := [row for row in batch if self.digests[row] in pictures]:
                found = runner.collect(
                    [View(pictures[self.digests[row]]) for row in copied], ["embedding"], "Calibrating"
                )
                rows += [copied[position] for position in found.positions]
                vectors.append(found.tensors["embedding"].numpy())
        return replace(self.at(np.array(rows, int)), vectors=np.concatenate(vectors))

    def calibrate(self, store: Store, precision: float, earlier: Calibration | None = None) -> Calibration | None:
        """Calibrate on those that have not joined the index since. Return None if too few are left."""
        stored = {record.digest for record in store.find("digest", self.pictures) if not record.removed}
        held_out, present = self.at(np.flatnonzero([digest not in stored for digest in self.digests])), store.renames()
        if len(held_out.labels) < FEWEST_IMAGES:
            return None
        labels = np.array([present.get(label, label) for label in held_out.labels.tolist()], object)
        centre = centre_of(store, earlier)
        evidence = evidence_of(store, held_out.vectors, labels, held_out.scenes, centre)
        if not (evidence.is_known & evidence.is_asked).any():
            return None
        return replace(Calibration.fit(evidence, "held-out images", precision, centre, earlier), origin=self.origin)


def copies_of(files: Sequence[Path]) -> dict[str, bytes]:
    """Return the copy to keep of each image that can be read, by its file's digest."""
    copies = zip(in_background(digest_of, files), in_background(_copy_of, files), strict=True)
    return {digest: copy for digest, copy in copies if digest and copy}


def keep_queries(store: Store, queries: GivenQueries | None, copies: Mapping[str, bytes]) -> None:
    """Make these the index's calibration images, in place of any others. `copies` has those that it still lacks."""
    before = GivenQueries.read(store)
    for digests in batches(copies, 64):
        store.put_documents("calibration", {digest: copies[digest] for digest in digests})
    store.put_documents("index", {DOCUMENT: queries.as_document() if queries else None})
    unused = (before.pictures if before else set()) - (queries.pictures if queries else set())
    store.put_documents("calibration", dict.fromkeys(unused))
