"""Verifies a query's best classes by keypoints, and keeps the keypoints of the index's images for that.

The stored keypoints are documents named after their image's digest. They only save time: where one is missing, it is
computed from the image.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from .._console import progress
from .._data import ImageSource, has_plain_background, in_background
from .._files import box_of, digest_of
from .._matching import Alignment, Keypoints, align
from .._search import keypoints_of_query, keypoints_to_store
from .records import Filter, Record
from .search import Request, search
from .store import Store, batches

DEPTH = 20  # The most classes that are verified for a query. So the cost does not grow with the index.
_ALWAYS, _WITHIN = 4, 0.3  # Past the first few, a class is verified if it is within this cosine of the best.
_QUERIES_AT_ONCE = 16
_IMAGES_AT_ONCE = 128
_MOST_REMEMBERED = 2048
MOST_JUDGED = 16_384  # Of a larger change, no image is taken for a studio picture.

Alignments = dict[str, Alignment | None]
"""By the images' ids. None means that an image was not found. One that could not be read is left out."""


def worth_verifying(cosines: np.ndarray) -> np.ndarray:
    """Mark the cells of `cosines`, (queries, classes), that keypoints could still make the best."""
    ranks = np.argsort(-cosines, axis=1, kind="stable").argsort(1)
    is_close = cosines >= cosines.max(1, keepdims=True, initial=-np.inf) - _WITHIN
    return np.isfinite(cosines) & (ranks < DEPTH) & (is_close | (ranks < _ALWAYS))


def nearest_of_classes(
    store: Store, vector: np.ndarray, labels: Sequence[str], only: Filter, own: Record | None = None
) -> dict[str, str]:
    """Return the id of each class's nearest image, among those that pass `only` and are not the query's `own`."""
    if not labels:
        return {}
    found, _ = search(store, vector[None], Request(len(labels), only.also("label", labels), one_per_label=True), [own])
    return {label: id for label, id in zip(found.labels[0], found.ids[0], strict=True) if id is not None}


def note_studio_pictures(store: Store, ids: Sequence[str]) -> None:
    def judge() -> dict[str, bytes]:
        records = [record for record in store.find("id", ids) if record.digest and not record.removed]
        records = [record for record in records if not box_of(record.path or "")]  # Each would decode its photograph.
        judged = in_background(has_plain_background, list(map(store.image_of, records)))
        return {str(record.digest): b"1" for record, is_plain in zip(records, judged, strict=True) if is_plain}

    if 0 < len(ids) <= MOST_JUDGED and (found := store.read(judge)):
        store.write(store.put_documents, "studio", found)


def _packed(image: Path | bytes, digest: str | None) -> bytes | None:
    """A file that has changed since it was indexed no longer shows what its record stands for."""
    return keypoints_to_store(image) if digest in (None, digest_of(image)) else None


class Verifier:
    """Compares pictures with the images of a store. It remembers the keypoints that it has had to compute."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._computed: dict[str, bytes | None] = {}

    def _compute(self, records: Sequence[Record]) -> dict[str, bytes | None]:
        """Return the keypoints of these images by their ids, without looking for stored ones."""
        if len(self._computed) > _MOST_REMEMBERED:
            self._computed.clear()
        new = {each.digest or each.id: each for each in records if (each.digest or each.id) not in self._computed}
        images = [(self._store.image_of(record), record.digest) for record in new.values()]
        self._computed.update(zip(new, in_background(lambda pair: _packed(*pair), images), strict=True))
        return {record.id: self._computed[record.digest or record.id] for record in records}

    def _keypoints(self, ids: set[str]) -> dict[str, Keypoints]:
        records = self._store.find("id", ids)
        stored = self._store.documents("keypoints", {record.digest for record in records if record.digest})
        packed = self._compute([record for record in records if record.digest not in stored])
        packed |= {record.id: stored[record.digest] for record in records if record.digest in stored}
        return {id: Keypoints.unpack(content) for id, content in packed.items() if content}

    def alignments(self, pictures: Sequence[ImageSource], ids: Sequence[set[str]]) -> Iterator[Alignments]:
        """Yield for each picture where its `ids` are in it."""
        for batch in progress(list(batches(range(len(pictures)), _QUERIES_AT_ONCE)), "Verifying"):
            stored = self._keypoints({id for i in batch for id in ids[i]})
            asked = [i for i in batch if ids[i] & stored.keys()]
            queries = dict(zip(asked, in_background(keypoints_of_query, [pictures[i] for i in asked]), strict=True))
            cells = [(i, id) for i in asked for id in sorted(ids[i] & stored.keys())]
            pairs = [(queries[i], stored[id]) for i, id in cells]
            found = dict(zip(cells, in_background(lambda pair: align(*pair), pairs), strict=True))
            for i in batch:
                yield {id: found[i, id] for id in ids[i] & stored.keys()}

    def keep(self, ids: Sequence[str]) -> None:
        """Store the keypoints that these images lack. Writers wait only while a batch is written."""
        store = self._store

        def missing(batch: list[str]) -> dict[str, bytes]:
            records = [record for record in store.find("id", batch) if record.digest and not record.removed]
            stored = store.documents("keypoints", {str(record.digest) for record in records})
            records = [record for record in records if record.digest not in stored]
            packed = self._compute(records)
            return {str(record.digest): content for record in records if (content := packed[record.id])}

        def put(contents: dict[str, bytes]) -> None:
            present = {str(record.digest) for record in store.find("digest", contents) if not record.removed}
            store.put_documents("keypoints", {digest: contents[digest] for digest in present})

        for batch in progress(list(batches(ids, _IMAGES_AT_ONCE)), "Finding keypoints"):
            if contents := store.read(missing, batch):
                store.write(put, contents)
