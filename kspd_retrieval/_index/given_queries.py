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
from .._recognition import KEPT_CLASSES, NEIGHBOURS, Evidence, Images, Rule
from .naming import Namer
from .records import Filter
from .store import Store, batches

DOCUMENT = "calibration images"
SYNTHETIC = "synthetic views"  # As an `origin`. That of DATA is an absolute path.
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


def evidence_of(store: Store, vectors: np.ndarray, queries: Images, centre: np.ndarray | None) -> Evidence:
    """Ask for labelled images. If the index has all their classes, they also stand in for unknown ones."""
    namer, sizes = Namer(store, Rule(centre=centre)), store.class_sizes()
    nearest = store.search(vectors, NEIGHBOURS, Filter()).nearest
    truths = np.array([label if label in sizes else None for label in queries.labels], object)
    shortlist = namer.shortlist(store, vectors, nearest, length=KEPT_CLASSES)
    asked = Evidence.of(shortlist, queries._replace(labels=truths), namer.peers)
    return Evidence.joined([asked, asked.as_unknown()]) if asked.is_known.all() else asked


@dataclass(frozen=True)
class GivenQueries:
    """Labelled images that are not in the index. Each array has a row for each.

    Attributes:
        origin: The name of their DATA.
        digests: Of their files, or empty. The copy of each is the document of that name, of the kind "calibration".
        sources: For a synthetic view, the digest of the index's image that it shows. It is empty for a photograph.
        drawn_at, is_of_studio: Of synthetic views: how many images the index had, and whether most were cut out.
        props: The digests of the images that their clutter is made of, with spaces between.
    """

    origin: str
    labels: np.ndarray
    scenes: np.ndarray
    digests: np.ndarray
    vectors: np.ndarray
    sources: np.ndarray
    drawn_at: int = 0
    is_of_studio: bool = False
    props: str = ""

    @classmethod
    def of(cls, origin: str, samples: Sequence[Sample], vectors: np.ndarray) -> Self:
        labels, scenes, digests = Images.of(samples, find_scenes(samples).numbers)
        return cls(origin, labels.astype(str), scenes, digests, vectors, np.full(len(samples), ""))

    @classmethod
    def read(cls, store: Store) -> Self | None:
        document = store.documents("index", [DOCUMENT]).get(DOCUMENT)
        return cls.parse(document) if document else None

    @classmethod
    def parse(cls, document: bytes) -> Self:
        with np.load(io.BytesIO(document)) as stored:
            return cls(**{name: value if value.ndim else value.item() for name, value in stored.items()})

    @property
    def is_synthetic(self) -> bool:
        return self.origin == SYNTHETIC

    @property
    def pictures(self) -> set[str]:
        return set(self.digests.tolist()) - {""}

    def as_document(self) -> bytes:
        np.savez(file := io.BytesIO(), **vars(self))
        return file.getvalue()

    def at(self, rows: Sequence[int] | np.ndarray) -> Self:
        return replace(self, **{name: value[rows] for name, value in vars(self).items() if np.ndim(value)})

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

    def evidence(self, store: Store, centre: np.ndarray | None) -> Evidence:
        """Ask for those that have not joined the index since. A synthetic one has the present label of its picture."""
        if self.is_synthetic:
            records = store.find("digest", set(self.sources.tolist()))
            present = {record.digest: record.label for record in records if not record.removed}
            labels = [present.get(digest) for digest in self.sources.tolist()]
        else:
            stored = {record.digest for record in store.find("digest", self.pictures) if not record.removed}
            renamed, pairs = store.renames(), zip(self.labels.tolist(), self.digests.tolist(), strict=True)
            labels = [None if digest in stored else renamed.get(label, label) for label, digest in pairs]
        rows = np.flatnonzero([label is not None for label in labels])
        if not len(rows):
            return Evidence.nothing()
        queries = Images(np.array(labels, object)[rows], self.scenes[rows], self.digests[rows])
        return evidence_of(store, self.vectors[rows], queries, centre)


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
