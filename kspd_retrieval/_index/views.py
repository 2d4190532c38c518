"""Draws synthetic views of an index's images: to describe a class of few images, and to calibrate a catalogue.

The views are never images of the index. Of an image's views it keeps one vector, as a document that is named after the
image's digest and that `Namer` adds to the sum of the image's class.
"""

import io
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from .._console import say
from .._data import FEW_IMAGES, Stage, Synthetic, View, in_background, is_catalogue
from .._embedding import Runner
from .._errors import KSPDError
from .._files import digest_of
from .given_queries import SYNTHETIC, GivenQueries, keep_queries
from .model import learned_classes
from .naming import ALL_SCORED_UP_TO
from .records import Record
from .store import Store

# The budget of one change, in views. If that leaves an image too few, none gets any.
_MOST_VIEWS = 4096
_FEWEST_OF_AN_IMAGE, _MOST_OF_AN_IMAGE = 4, 8
_SHARE_OF_VIEWS = 0.75  # The rest of what an image adds to its class is its own vector.
_PROPS = 16
_QUERIES_OF_AN_IMAGE, _FEWEST_QUERIES, _MOST_QUERIES = 6, 48, 192
_SIDE_OF_A_QUERY = 480


def _stage(store: Store) -> Stage:
    return Stage(tuple((store.image_of(record), record.label) for record in store.sample(_PROPS)))


def lacking_views(store: Store, ids: Collection[str] | None) -> list[Record]:
    """Return those of the images, or of all, whose class has few and is new to the head."""
    if store.count_classes() > ALL_SCORED_UP_TO:
        return []
    records = None if ids is None else store.find("id", ids)
    sums = store.class_sums(None if records is None else {record.label for record in records if record.label})
    few = {label for label, count in zip(sums.labels, sums.counts, strict=True) if count <= FEW_IMAGES}
    few = few and few.difference(learned_classes(store))
    records = store.find("label", few) if records is None else records
    by_digest = {each.digest: each for each in records if each.label in few and each.digest and not each.removed}
    stored = store.documents("views", set(map(str, by_digest)))
    return [record for digest, record in by_digest.items() if digest not in stored and store.has_image(record)]


def keep_views(store: Store, runner: Runner, model: str, ids: Collection[str] | None = None) -> None:
    """Give views to those of the images that need them. `runner` is for this process alone, and runs `model`."""

    def plan() -> tuple[list[Record], np.ndarray, list[View]]:
        records = lacking_views(store, ids)
        each = min(_MOST_OF_AN_IMAGE, _MOST_VIEWS // max(1, len(records)))
        if not records or each < _FEWEST_OF_AN_IMAGE:
            return [], np.empty(0), []
        stage = _stage(store)
        views = [
            View(Synthetic(picture, record.label, stage, int(str(record.digest)[:8], 16) + turn))
            for record, picture in zip(records, map(store.image_of, records), strict=True)
            for turn in range(each)
        ]
        return records, store.vectors([record.id for record in records]), views

    records, vectors, views = store.read(plan)
    if not views:
        return
    found = runner.collect(views, ["embedding"], "Drawing views")
    owners, shifts = np.array(found.positions, int) // (len(views) // len(records)), {}
    for i in np.unique(owners):
        shift = _SHARE_OF_VIEWS * (found.tensors["embedding"].numpy()[owners == i].mean(0) - vectors[i])
        if np.isfinite(shift).all():
            shifts[str(records[i].digest)] = shift.astype("<f4").tobytes()
    with store.writing():
        if store.state.settings.model == model:
            present = {str(record.digest) for record in store.find("digest", shifts) if not record.removed}
            store.put_documents("views", {digest: shifts[digest] for digest in present})


def some_views(store: Store) -> list[Synthetic]:
    """Return views of a few of a catalogue's images, to show what they are like."""
    if not is_catalogue(store.count(), store.count_classes()):
        return []
    stage = _stage(store)
    return [
        Synthetic(*prop, stage, 100 * i + turn)
        for i, prop in enumerate(stage.props)
        for turn in range(_MOST_OF_AN_IMAGE)
    ]


def queries_are_due(store: Store) -> bool:
    """Return whether the index is a catalogue with no queries, or with synthetic ones that it has outgrown."""
    count = store.count()
    if not is_catalogue(count, store.count_classes()) or not any(map(store.has_image, store.sample(_PROPS))):
        return False
    given = GivenQueries.read(store)
    return not given or (given.is_synthetic and (count >= 2 * given.drawn_at or len(given.labels) < _FEWEST_QUERIES))


def _as_query(view: Synthetic) -> bytes | None:
    with suppress(KSPDError):
        side = min(_SIDE_OF_A_QUERY, 2 * max(view.stage.cutout(view.picture).tight.size))
        view.draw(side).save(file := io.BytesIO(), "JPEG", quality=85)
        return file.getvalue()
    return None


def keep_synthetic_queries(store: Store, runner: Runner, model: str) -> None:
    """Draw harsh views of a sample of the images, and keep them as the index's calibration images."""

    def plan() -> tuple[list[Record], list[Synthetic], int, str]:
        records = [record for record in store.sample(_MOST_QUERIES) if record.label and record.digest]
        count = np.clip(_QUERIES_OF_AN_IMAGE * len(records), _FEWEST_QUERIES, _MOST_QUERIES) if records else 0
        stage, pictures = _stage(store), {record.id: store.image_of(record) for record in records}
        shown = [records[i % len(records)] for i in range(count)]
        views = [Synthetic(pictures[each.id], each.label, stage, i, is_harsh=True) for i, each in enumerate(shown)]
        return shown, views, store.count(), " ".join(each.digest or "" for each in store.sample(_PROPS))

    records, views, count, props = store.read(plan)
    drawn = {i: content for i, content in enumerate(in_background(_as_query, views)) if content}
    if not drawn:
        return
    say(f"Calibrating on {len(drawn):,} synthetic views, since the classes have few images.")
    found = runner.collect(list(map(View, drawn.values())), ["embedding"], "Calibrating")
    digests = [str(digest_of(content)) for content in drawn.values()]
    queries = GivenQueries(
        origin=SYNTHETIC,
        labels=np.array([records[i].label for i in drawn]),
        scenes=np.arange(len(drawn)),
        digests=np.array(digests),
        vectors=found.tensors["embedding"].numpy(),
        sources=np.array([records[i].digest for i in drawn]),
        drawn_at=count,
        props=props,
        is_of_studio=bool(np.mean([views[i].stage.cutout(views[i].picture).is_cut for i in drawn]) > 0.5),
    )
    with store.writing():
        before = GivenQueries.read(store)
        if store.state.settings.model == model and (not before or before.is_synthetic):
            keep_queries(store, queries, dict(zip(digests, drawn.values(), strict=True)))


def forget(store: Store, records: Sequence[Record]) -> None:
    """Delete what was derived from these images, unless the index still has their bytes. It must be writing."""
    digests = {record.digest for record in records if record.digest}
    digests -= {record.digest for record in store.find("digest", digests) if not record.removed}
    if not digests:
        return
    for kind in ("views", "keypoints", "studio"):
        store.put_documents(kind, dict.fromkeys(digests))
    given = GivenQueries.read(store)
    if given and digests.intersection(given.props.split()):  # It may be in any view. The next calibration draws others.
        keep_queries(store, None, {})
    elif given and (is_gone := np.isin(given.sources, list(digests))).any():
        keep_queries(store, given.at(np.flatnonzero(~is_gone)), {})
