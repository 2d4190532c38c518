"""Which of an index's images a query may match."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from .._console import warn
from .._data import as_label
from .._errors import KSPDError, unknown
from .._files import unicode_forms
from .catalogue import IS_AMONG, Catalogue

Names = str | Iterable[str]
Where = Mapping[str, Names]

_OWN_COLUMNS = ("label", "id")


def as_names(names: Names | None) -> list[str]:
    if names is None:
        return []
    return [str(name) for name in (names if isinstance(names, Iterable) and not isinstance(names, str) else [names])]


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

    def rows(self, catalogue: Catalogue) -> np.ndarray:
        """Those that pass, ascending."""
        tests, values = [], []
        for column, names in self.conditions:
            if column in _OWN_COLUMNS:
                tests.append(f"{column} {IS_AMONG}")
            else:
                tests.append(f"EXISTS (SELECT 1 FROM json_each(meta) WHERE key {IS_AMONG} AND value {IS_AMONG})")
                values.append(json.dumps(unicode_forms(column)))
            values.append(json.dumps([form for name in names for form in unicode_forms(name)]))
        return catalogue.rows(" AND ".join(tests), *values)

    def explain_why_none_pass(self, catalogue: Catalogue) -> None:
        """A column that no image has is an error. A value that none has gets a warning, since images come and go."""
        for column, names in self.conditions:
            if column not in (columns := [*_OWN_COLUMNS, *catalogue.columns()]):
                raise unknown("column", column, columns)
            present = catalogue.values_of(column)
            if names and present.isdisjoint(names):
                warn(str(unknown(column, names[0], present)))
