"""Filters, which restrict a query to the images that have certain labels or column values."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from .._console import warn
from .._data import as_label
from .._errors import KSPDError, RequestError, unknown
from .catalogue import Catalogue

Names = str | Iterable[str]
"""One label, id or value, or several."""

Where = Mapping[str, Names]
"""For each column, the values that it may have."""

OWN_COLUMNS = ("label", "id")  # These are fields of an `Item`. All other columns are in its `meta`.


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


@dataclass(frozen=True)
class Filter:
    """The conditions that an image must meet to match a query.

    Each condition is a column and its allowed values, and an image must meet all of them. They are
    tuples, so that a filter can be the key of a cache.
    """

    conditions: tuple[tuple[str, tuple[str, ...]], ...]

    @classmethod
    def of(cls, label: Names | None, where: Where | None) -> Self | None:
        """Return the filter for these arguments of `Index.query`, or None if there is none."""
        if where is not None and not isinstance(where, Mapping):
            example = {"store": "north"}
            raise KSPDError(f"where takes columns with their values, such as {example}, not {where!r}.")
        given: list[tuple[str, Names]] = []
        if label is not None:
            given.append(("label", label))
        if where:
            given.extend(where.items())
        if not given:
            return None

        conditions = []
        for column, names in given:
            values = {as_label(name) or "" for name in as_names(names)}
            conditions.append((str(column).strip(), tuple(sorted(values))))
        return cls(tuple(conditions))

    def explain_why_none_pass(self, catalogue: Catalogue) -> None:
        """Raise for a column that no image has, and warn of a value that no image has.

        A missing value is not an error, since the images that had it may simply have been removed.
        """
        for column, values in self.conditions:
            known_columns = [*OWN_COLUMNS, *catalogue.columns()]
            if column not in known_columns:
                raise RequestError(str(unknown("column", column, known_columns)))
            known_values = catalogue.values_of(column)
            if values and known_values.isdisjoint(values):
                warn(str(unknown(column, values[0], known_values)))
