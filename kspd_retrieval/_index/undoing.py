"""Takes a change back. What a later change has touched since stays as it is.

Undoing is a change too, so nothing is lost by it, and it can be undone.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .._console import some, warn
from .._errors import RequestError
from .classes import as_document, move_class
from .given_queries import DOCUMENT, GivenQueries, keep_queries
from .history import AUTOMATIC, DAYS, Change, Journal, Part, history_of
from .model import IndexModel
from .naming import Calibrated
from .records import Record
from .search import embed
from .store import Store
from .views import forget

_NOTICED = ("label", "removed", "digest")  # With the columns, the fields whose later change a person would miss.
_UNNOTICED = ("path", "listed", "picture", "source", "stamp")


def change_to_undo(store: Store, id: str | None) -> Change:
    """Without an id, it is the last that a person made, and that is neither an undoing nor undone."""
    history = history_of(store)
    if id is None:
        of_lost_models = [change.id for change, _ in history if "model" in change.details][1:]
        for change, is_undone in history:
            if not (is_undone or change.undoes or change.origin == AUTOMATIC or change.id in of_lost_models):
                return change
        raise RequestError(f"There is nothing to undo. A change is kept for {DAYS} days.")
    for change, is_undone in history:
        if change.id == id.strip().lower():
            if is_undone:
                raise RequestError(f"The change {change.id} is undone already.")
            return change
    raise RequestError(f"No change of the last {DAYS} days has the id {id!r}. `kspd index history` lists them.")


def _reverted(
    before: Mapping[Any, Any], after: Mapping[Any, Any], now: Mapping[Any, Any]
) -> tuple[dict[Any, Any], set[Any]]:
    """Take back each value that changed from `before` to `after`. Also return the keys that have changed again."""
    changed = [key for key in {**before, **after} if before.get(key) != after.get(key)]
    values = {**now, **{key: before.get(key) for key in changed if now.get(key) == after.get(key)}}
    disputed = {key for key in changed if values.get(key) != before.get(key)}
    return {key: value for key, value in values.items() if value is not None}, disputed


def _standing_since(store: Store, change: Change) -> list[Change]:
    """Return the later changes, the oldest first, without those that cancel each other."""
    later = {each.id: (each, is_undone) for each, is_undone in reversed(history_of(store)) if each.time > change.time}
    return [each for each, is_undone in later.values() if not is_undone and each.undoes not in later]


def _moved_class(change: Change) -> list[str] | None:
    return change.details.get("renamed") or change.details.get("merged")


def _labels_now(store: Store, later: list[Change]) -> dict[str | None, str]:
    """Follow labels through the later changes. The former labels alone lose one that is undone or used again."""
    moved: dict[str | None, str] = {}
    for old, new in filter(None, map(_moved_class, later)):
        moved = {old: new} | {first: new if label == old else label for first, label in moved.items()}
    present = store.renames()
    return {**present, **{first: present.get(label, label) for first, label in moved.items()}}


def _with_later_vectors(store: Store, part: Part, later: list[Change]) -> set[str]:
    """Return the ids whose vectors later changes replaced, among those that have no digest to show it."""
    ids = {
        id
        for id, (before, after) in part.records.items()
        if after and not after.digest and (before is None or id in part.vectors)
    }
    return {id for each in later for id in Part.whole(store, each).vectors if id in ids} if ids else ids


def _under(present: Mapping[str | None, str], record: Record | None) -> Record | None:
    return replace(record, label=present[record.label]) if record and record.label in present else record


def _restored(before: Record | None, after: Record | None, now: Record | None) -> tuple[Record | None, bool]:
    """Return what a record becomes, and whether a later change stands in the way of some of that."""
    if now is None:
        return (before, False) if after is None else (None, before is not None)
    if after is None:
        return now, before is not None and now.digest != before.digest
    if before is None:
        is_as_added = all(getattr(now, name) == getattr(after, name) for name in ("digest", "label", "meta", "picture"))
        return (None, False) if is_as_added or now.removed else (now, True)
    names = (*_NOTICED, *_UNNOTICED)
    values, disputed = _reverted(*({name: getattr(each, name) for name in names} for each in (before, after, now)))
    if "digest" in disputed:
        return now, True
    meta, disputed_columns = _reverted(before.meta, after.meta, now.meta)
    restored: dict[str, Any] = dict.fromkeys(names) | values
    record = replace(now, meta=meta, **restored)
    if now.picture and not record.picture and not record.path:
        return now, True
    return record, bool(disputed.intersection(_NOTICED) or disputed_columns)


def _vectors_for(
    store: Store, model: IndexModel, change: Change, part: Part, records: list[Record], now: Mapping[str, Record]
) -> dict[str, np.ndarray]:
    """Return the vectors of those records that cannot keep their own. Under another model they are embedded again."""
    settings, pictures = store.state.settings, part.of_kind("picture")
    vectors, lacking = {}, {}
    for record in records:
        present = now.get(record.id)
        if record.removed:
            if present is None:
                vectors[record.id] = np.zeros(settings.dim, np.float32)
        elif record.id in part.vectors and change.model == settings.model:
            vectors[record.id] = part.vectors[record.id]
        elif present is None or present.removed or present.digest != record.digest:
            lacking[record.id] = pictures.get(record.picture or "", (None,))[0] or store.image_of(record)
    if lacking:
        vectors.update(zip(lacking, embed(list(lacking.values()), model, settings)[0], strict=True))
    return vectors


def _former_labels(store: Store, change: Change, part: Part) -> dict[str, bytes | None]:
    pairs, now = part.of_kind("former"), store.documents("former")
    old = next(iter(_moved_class(change) or ()), None)
    is_reused = (
        old is not None and old not in now and (store.class_sums([old]).labels or store.documents("class", [old]))
    )
    if is_reused or any(now.get(label) not in pair for label, pair in pairs.items()):
        raise RequestError(f"A label of the change {change.id} was renamed again or used again since. Undo that first.")
    return {label: before for label, (before, _) in pairs.items()}


def _class_columns(
    store: Store, part: Part, present: Mapping[str | None, str]
) -> tuple[dict[str, bytes | None], list[str]]:
    pairs = {present.get(label, label): pair for label, pair in part.of_kind("class").items()}
    now, documents, kept = store.documents("class", pairs), {}, []
    for label, pair in pairs.items():
        columns, disputed = _reverted(*(json.loads(each or b"{}") for each in (*pair, now.get(label))))
        documents[label] = as_document(columns)
        kept += [f"the {column} of {label!r}" for column in sorted(disputed)]
    return documents, kept


def undo_contents(journal: Journal, model: IndexModel, change: Change) -> list[str]:
    """Undo a change to images and classes. Return the ids of the images that it wrote."""
    store = journal.store
    part, later = Part.whole(store, change), _standing_since(store, change)
    present, overwritten = _labels_now(store, later), _with_later_vectors(store, part, later)
    former = _former_labels(store, change, part)
    then = {label: new for label, new in present.items() if label not in former}
    then |= {label: new.decode() for label, new in former.items() if new}
    renamed = change.details.get("renamed")
    columns, kept = ({}, []) if renamed else _class_columns(store, part, {} if former else present)

    now, records, deleted = {record.id: record for record in store.find("id", part.records)}, [], []
    generation = Calibrated.read(store).generation
    for id, (before, after) in part.records.items():
        record, is_disputed = _restored(_under(then, before), _under(present, after), now.get(id))
        if id in overwritten and id in now and not now[id].removed:
            record, is_disputed = now[id], True
        kept += [f"the image {id!r}"] * is_disputed
        if record is None:
            deleted += [id] * (id in now)
        elif record != now.get(id) or (id in part.vectors and not is_disputed):
            records.append(replace(record, generation=generation))
    if (
        kept
        and not (records or deleted or former)
        and columns == dict.fromkeys(columns) | store.documents("class", columns)
    ):
        raise RequestError(f"Later changes have replaced all of {change.id}: {some(kept, 3)}. Undo those first.")
    vectors = _vectors_for(store, model, change, part, records, now)

    journal.describe(f"Undid: {change.description}", renamed=renamed and renamed[::-1])
    journal.log()
    journal.put_documents("former", former)
    journal.put_documents("class", columns)
    used = {record.picture for record in records}
    journal.put_pictures({name: old for name, (old, _) in part.of_kind("picture").items() if old and name in used})
    if with_vectors := [record for record in records if record.id in vectors]:
        journal.put(with_vectors, np.stack([vectors[record.id] for record in with_vectors]))
    journal.put([record for record in records if record.id not in vectors])
    journal.delete(deleted)
    replaced = [now[id] for id in (*deleted, *(record.id for record in records)) if id in now]
    journal.put_pictures({each.picture: None for each in replaced if each.picture and each.picture not in used})
    forget(store, replaced)
    if renamed:  # Its columns go back too, and what it has gained under its new label.
        move_class(journal, renamed[1], renamed[0])
    if kept:
        warn(f"Later changes stay, to {some(kept, 3)}.")
    return [record.id for record in records if not record.removed]


def replace_queries(journal: Journal, given: GivenQueries | None, copies: Mapping[str, bytes]) -> None:
    """Do `keep_queries` so that it can be undone, together with the precision that was asked for."""
    store, before = journal.store, GivenQueries.read(journal.store)
    journal.describe(journal.change.description, precision=Calibrated.read(store).precision)
    if before and before.is_synthetic:  # These can be drawn again, and may show a picture that is removed later.
        journal.log()
    else:
        journal.remember("index", [DOCUMENT])
        journal.remember("calibration", (before.pictures if before else set()) - (given.pictures if given else set()))
    keep_queries(store, given, copies)


def undo_calibration(journal: Journal, model: IndexModel, change: Change) -> None:
    """Bring back the former calibration images. The caller then calibrates on them."""
    store, part = journal.store, Part.whole(journal.store, change)
    later = [each for each, is_undone in history_of(store) if each.time > change.time and not is_undone]
    if any("precision" in each.details and not each.undoes for each in later):
        raise RequestError(f"The index was calibrated again since {change.id}. Undo that first.")
    document = part.of_kind("index").get(DOCUMENT, (None,))[0]
    given, name = GivenQueries.parse(document) if document else None, store.state.settings.model
    copies = {digest: copy for digest, (copy, _) in part.of_kind("calibration").items() if copy}
    if given and change.model != name:
        store.put_documents("calibration", copies)
        given = given.embedded_again(store, model.runner(name))
    journal.describe(f"Undid: {change.description}")
    replace_queries(journal, given, copies)
