"""What an index knows of an image and of a class, and the filters that select images by it."""

import functools
import hashlib
import os
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import NamedTuple, Self

from .._console import printable
from .._data import as_label, as_text, require_printable
from .._errors import KSPDError, RequestError
from .._files import file_of, unicode_forms

Names = str | Iterable[str]
"""One label, id or value, or several."""

Where = Mapping[str, Names]
"""For each column, the values that it may have."""

OWN_COLUMNS = ("label", "id")  # These are fields of a record. All other columns are in its `meta`.
TAG_RANGE = 2**63


class Listed(NamedTuple):
    """What DATA said of an image."""

    label: str | None
    meta: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Record:
    """One image of an index, without its vector.

    Attributes:
        path: The user's file, ending in its box if it has one. It is None if the index has only its `picture`.
        label, meta: What queries see. Where they differ from `listed`, a person has changed them.
        listed: What DATA last said, or None if no DATA is known to have listed the image.
        removed: When a person removed the image, in seconds since 1970. Its record stays, to keep it out.
        picture: The name of the index's own copy of the image, if it keeps one.
        source: The DATA that last listed the image: its path, then a zero byte and any split that was chosen.
        stamp: The file's size and modification time, which show cheaply that it has not changed.
        digest: A hash of the bytes that were embedded, which recognises the file after a move.
        generation: How often the index had been calibrated when the image's label or vector last changed.
    """

    id: str
    path: str | None = None
    label: str | None = None
    meta: Mapping[str, str] = field(default_factory=dict)
    listed: Listed | None = None
    removed: float | None = None
    picture: str | None = None
    source: str | None = None
    stamp: str | None = None
    digest: str | None = None
    generation: int = 0

    @property
    def file(self) -> Path | None:
        return None if self.path is None else file_of(self.path)

    @property
    def has_file(self) -> bool:
        return self.file is not None and os.path.exists(self.file)  # noqa: PTH110 (Path.exists raises if forbidden)

    @property
    def is_corrected(self) -> bool:
        return self.listed is not None and self.listed != (self.label, self.meta)

    def filter_tags(self) -> list[int]:
        """Return a tag for each value by which a `Filter` can select this image."""
        tags = [tag("id", self.id)]
        if self.label is not None:
            tags.append(label_tag(self.label))
        return tags + [column_tag(name, value) for name, value in self.meta.items()]


def checked_text(what: str, value: object) -> str:
    """Return a user's value as text. `what` names it in the error message."""
    if isinstance(value, Collection) and not isinstance(value, str):
        raise KSPDError(f"{what} must be one text or number, not {value!r}.")
    text = "" if value is None else as_text(str(value))
    require_printable(what, text)
    return text


def checked_label(label: object) -> str | None:
    return as_label(checked_text("The label", label))


def migrated_label(label: str | None) -> str | None:
    """Return a label of an earlier format in normal form. Those formats allowed any character."""
    return as_label(printable((label or "").replace("\0", "")))


def migrated_listing(path: str, label: str | None, meta: Mapping[str, str]) -> Listed | None:
    """Earlier formats do not say who gave a label. Only one that is also a folder above the file is surely DATA's."""
    if label is None or not set(label.split("/")) <= set(map(migrated_label, PurePath(path).parts[:-1])):
        return None
    return Listed(label, meta)


def tag(kind: str, *parts: str | bytes) -> int:
    """Hash a value to a number below `TAG_RANGE`, as in `tag("label", "sparrow")`.

    Stores search by these numbers, so that no text needs escaping. They also keep them, so this must never change.
    """
    digest = hashlib.blake2b(kind.encode(), digest_size=8)
    for part in parts:
        content = part if isinstance(part, bytes) else part.encode(errors="surrogatepass")
        digest.update(len(content).to_bytes(8, "little") + content)
    return int.from_bytes(digest.digest(), "little") % TAG_RANGE


@functools.lru_cache(2**12)
def label_tag(label: str) -> int:
    return tag("label", label)


@functools.lru_cache(2**12)
def column_tag(*name_and_value: str) -> int:
    """Return the tag for having a column, or with a second argument for having that value in it."""
    return tag("column", *(unicodedata.normalize("NFC", text) for text in name_and_value))


def as_names(names: Names | None) -> list[str]:
    """Return one name, several names or None as a list of strings."""
    if names is None:
        return []
    if isinstance(names, str) or not isinstance(names, Iterable):
        return [str(names)]
    return [str(name) for name in names]


def parse_where(conditions: Iterable[str], name: str) -> dict[str, list[str]]:
    """Parse texts of the form COLUMN=VALUE. `name` is the option's name, for the error message."""
    values: dict[str, list[str]] = {}
    for condition in conditions:
        column, equals, value = condition.partition("=")
        column = column.strip()
        if not equals or not column:
            raise RequestError(f"{name} takes COLUMN=VALUE, such as store=north, not {condition!r}.")
        values.setdefault(column, []).append(value)
    return values


class Condition(NamedTuple):
    """An image meets it if it has one of the `values` in the column, or else one of the `labels`."""

    column: str
    values: tuple[str, ...]
    labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class Filter:
    """Conditions that an image must all meet."""

    conditions: tuple[Condition, ...] = ()

    @classmethod
    def of(cls, label: Names | None, where: Where | None) -> Self:
        """Return the filter for these arguments of `Index.query`."""
        if where is not None and not isinstance(where, Mapping):
            example = {"store": "north"}
            raise KSPDError(f"where takes columns with their values, such as {example}, not {where!r}.")
        only = cls() if label is None else cls().also("label", label)
        for column, names in (where or {}).items():
            only = only.also(str(column).strip(), names)
        return only

    def __bool__(self) -> bool:
        return bool(self.conditions)

    def also(self, column: str, names: Names) -> Self:
        normal = as_label if column == "label" else as_text
        values = sorted({normal(name) or "" for name in as_names(names)})
        return type(self)((*self.conditions, Condition(column, tuple(values))))

    def tags(self) -> list[list[int]]:
        """Return for each condition the tags of which an image must have one. See `Record.filter_tags`."""
        tags = []
        for column, values, labels in self.conditions:
            if column in OWN_COLUMNS:
                tags.append([tag(column, form) for value in values for form in unicode_forms(value)])
            else:
                tags.append([column_tag(column, value) for value in values])
            tags[-1] += map(label_tag, labels)
        return tags
