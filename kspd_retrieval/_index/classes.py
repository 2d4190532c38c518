"""A class's record: its columns, and its former labels.

The columns are a document of the kind "class", named after the label. Each former label is one of the kind "former",
which holds the present label.
"""

import functools
import json
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from .._data import FORMER, ClassTable, Data, read_classes
from .._errors import KSPDError, RequestError, unknown
from .._files import absolute
from .history import Journal
from .naming import Calibrated
from .records import Filter, checked_label, checked_text, column_tag
from .store import Store


def as_document(columns: Mapping[str, str]) -> bytes | None:
    return json.dumps(dict(columns)).encode() if columns else None


def class_table(store: Store) -> ClassTable:
    """Return the records of the classes that have one. `with_every_class` adds the others."""
    former = {str(label): present for label, present in store.renames().items()}
    return ClassTable({label: json.loads(document) for label, document in store.documents("class").items()}, former)


def with_every_class(table: ClassTable, sizes: Mapping[str, int]) -> ClassTable:
    return ClassTable({label: {} for label in (*sizes, *table.former.values())} | dict(table.columns), table.former)


class Classes:
    """The records of one state of a store, as queries use them."""

    def __init__(self, table: ClassTable) -> None:
        self.table = table

    @classmethod
    def read(cls, store: Store) -> Self:
        return cls(class_table(store))

    @functools.cached_property
    def _labels_by_tag(self) -> Mapping[int, list[str]]:
        labels = defaultdict(list)
        for label, columns in self.table.columns.items():
            for name, value in columns.items():
                labels[column_tag(name, value)].append(label)
        return labels

    @functools.cached_property
    def columns(self) -> set[str]:
        return {name for columns in self.table.columns.values() for name in columns}

    def values(self, column: str) -> set[str]:
        return {columns[column] for columns in self.table.columns.values() if column in columns}

    def widened(self, only: Filter) -> Filter:
        """Let an image pass by its class's columns too, and by its class's former labels."""
        conditions = []
        for each in only.conditions:
            if each.column == "label":
                labels = [self.table.former[value] for value in each.values if value in self.table.former]
            elif each.column in self.columns:
                labels = [
                    label for v in each.values for label in self._labels_by_tag.get(column_tag(each.column, v), ())
                ]
            else:
                labels = []
            conditions.append(each._replace(labels=tuple(labels)))
        return Filter(tuple(conditions))


def as_class_table(table: object) -> ClassTable:
    """Check the argument of `Index.set_classes`."""
    if isinstance(table, ClassTable):
        return table
    if isinstance(table, str | os.PathLike):
        return read_classes(absolute(table), table.columns.get("label") if isinstance(table, Data) else None)
    if not isinstance(table, Mapping) or not all(isinstance(columns, Mapping) for columns in table.values()):
        example = {"milk": {"price": "1.20"}}
        raise KSPDError(f"Give the path of a table, or each label's columns as in {example}, not {table!r:.80}.")
    checked: dict[str, Mapping[str, str]] = {}
    for given, columns in table.items():
        texts = {checked_text("A column", name): checked_text("A value", value) for name, value in columns.items()}
        if not (label := checked_label(given)) or any(name.lower() in ("", "label", FORMER) for name in texts):
            raise RequestError(f"A class needs a label, and its columns need names other than label and {FORMER}.")
        checked[label] = texts
    return ClassTable(checked)


def set_classes(writer: Journal | Store, store: Store, table: ClassTable, overwrite: bool = True) -> list[str]:
    """Set the table's columns, and return the labels that it names. Without `overwrite`, no class loses a value."""
    present, sizes = store.renames(), store.class_sizes()
    former = {
        old: present.get(new, new) for old, new in table.former.items() if old not in sizes and old not in present
    }
    former = {old: new for old, new in former.items() if old not in {*table.columns, *present.values()}}
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for label in sorted(table.columns, key=lambda label: label not in present):  # A present label's own row wins.
        rows[present.get(label, label)].update(table.columns[label])
    stored, documents = store.documents("class", rows), {}
    for label, columns in rows.items():
        before = json.loads(stored.get(label, b"{}"))
        merged = before | columns if overwrite or not before else before
        documents[label] = as_document({name: value for name, value in merged.items() if value})
    writer.put_documents("former", {old: new.encode() for old, new in former.items()})
    writer.put_documents("class", documents)
    return list(rows)


def move_class(journal: Journal, old: str, new: str) -> int:
    """Give `new` the images, the columns and the former labels of `old`. Return how many images those are."""
    store = journal.store
    stored = store.documents("class", [old, new])
    source, target = (json.loads(stored.get(label, b"{}")) for label in (old, new))
    journal.put_documents("class", {old: None, new: as_document(source | target)})
    former = {str(label): new.encode() for label, present in store.renames().items() if present == old and label != new}
    journal.put_documents("former", former)

    generation, members = Calibrated.read(store).generation, store.find("label", [old])
    journal.put([replace(record, label=new, generation=generation) for record in members])
    return sum(not record.removed for record in members)


def _has_images(store: Store, label: str) -> bool:
    return bool(store.class_sums([label]).labels)


def rename(journal: Journal, old: str, new: str) -> int:
    """Do what `Index.rename` describes, and return the number of images in the class."""
    store = journal.store
    if not _has_images(store, old) and not store.documents("class", [old]):
        raise RequestError(str(unknown("label", old, store.class_sizes())))
    if old == new:
        raise RequestError(f"The class already has the label {new!r}. Give another.")
    if (
        store.page(limit=1, label=new).records
        or store.page(limit=1, label=new, removed=True).records
        or store.documents("class", [new])
    ):
        journal.describe(f"Merged {old!r} into {new!r}", merged=[old, new])
    else:
        journal.describe(f"Renamed {old!r} to {new!r}", renamed=[old, new])
    # A label that is in use again no longer stands for another class.
    journal.put_documents("former", {old: new.encode(), new: None})
    return move_class(journal, old, new)
