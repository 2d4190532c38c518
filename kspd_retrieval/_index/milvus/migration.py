"""Migrates a collection of format version 1 in place. Most images stay as they are, and each step can be repeated."""

import base64
import json
from dataclasses import replace
from pathlib import PurePath

from ..._data import COPIES
from ..records import label_tag, migrated_label, tag
from ..store import Store
from .class_means import ClassMeans
from .schema import PARTITIONS, RECORD_FIELDS, fact_row, has_tag, record_of, settings_fact

_FORMER_KINDS = ("calibration", "damping", "trained", "note")


def migrate(store: Store, classes: ClassMeans) -> None:
    images, facts = classes.images, classes.facts
    former = list(facts.scan(has_tag(map(tag, _FORMER_KINDS)), [*RECORD_FIELDS, "vector"]))
    calibrations, directions, trained, notes = (
        [each for each in former if each["id"] == kind] for kind in _FORMER_KINDS
    )

    documents = {"trained": json.dumps([json.loads(entity["details"]) for entity in trained]).encode()}
    for entity in calibrations:
        stored = json.loads(entity["details"])
        rows = {fact_row("damping", str(i)) for i in range(stored["directions"])}
        documents["damping"] = facts.vectors_in(each for each in directions if each["row"] in rows).tobytes()
        calibration = {"fields": stored["fields"], "generation": 1, "count": images.count()}
        documents["calibration"] = json.dumps(calibration).encode()
    store.put_documents("index", documents)

    classes.mark_stale(entity["label"] for entity in notes)  # A note named a class that a killed writer left.
    odd_labels = [label for label in classes.sizes() if migrated_label(label) != label]
    condition = has_tag([tag("source", COPIES), *map(label_tag, odd_labels)])
    for entity in images.scan(condition, [*RECORD_FIELDS, "picture"]):
        record = replace(record_of(entity), label=migrated_label(entity["label"]))
        if entity["picture"]:
            name = PurePath(str(record.path)).name
            store.put_pictures({name: base64.b64decode(entity["picture"])})
            record = replace(record, path=None, source=None, listed=None, picture=name)
        store.put([record], images.vectors_in(images.get([entity["row"]], ["vector"]).values()))
    classes.refresh()
    facts.upsert([settings_fact(store.state.settings, PARTITIONS)])
    facts.delete(entity["row"] for entity in former)
