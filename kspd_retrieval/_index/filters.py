"""Which of an index's images a query may match."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from .._console import warn
from .._data import as_label
from .._errors import KSPDError, RequestError, unknown
from .catalogue import Catalogue

Names = str | Iterable[str]
Where = Mapping[str, Names]

OWN_COLUMNS = ("label", "id")


def as_names(names: Names | None) -> list[str]:
    if names is None:
        return []
    return [str(name) for name in (names if isinstance(names, Iterable) and not isinstance(names, str) else [names])]


def parse_where(conditions: Iterable[str], name: str) -> dict[str, list[str]]:
    """From texts of the form COLUMN=VALUE. `name` is that of the option, for the message."""
    values: dict[str, list[str]] = {}
    for condition in conditions:
        column, equals, value = condition.partition("=")
        if not (equals and column.strip()):
            raise RequestError(f"{name} takes COLUMN=VALUE, such as store=north, not {condition!r}.")
        values.setdefault(column.strip(), []).append(value)
    return values


@dataclass(frozen=True)
class Filter:
    """An image passes if, for each of the `conditions`, its column has one of the values."""

    conditions: tuple[tuple[str, tuple[str, ...]], ...]

    @classmethod
    def of(cls, label: Names | None, where: Where | None) -> Self | None:
        if where is not None and not isinstance(where, Mapping):
            raise KSPDError(f"where takes columns with their values, such as {{'store': 'north'}}, not {where!r}.")
        given = [*([] if label is None else [("label", label)]), *(where or {}).items()]
        conditions = tuple(
            (str(column).strip(), tuple(sorted({as_label(name) or "" for name in as_names(names)})))
            for column, names in given
        )
        return cls(conditions) if conditions else None

    def explain_why_none_pass(self, catalogue: Catalogue) -> None:
        """A column that no image has is an error. A value that none has gets a warning, since images come and go."""
        for column, names in self.conditions:
            if column not in (columns := [*OWN_COLUMNS, *catalogue.columns()]):
                raise RequestError(str(unknown("column", column, columns)))
            present = catalogue.values_of(column)
            if names and present.isdisjoint(names):
                warn(str(unknown(column, names[0], present)))
