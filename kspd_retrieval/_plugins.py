"""Classes by name: our own, those that a program has registered, and those of installed packages."""

from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from ._errors import KSPDError, unknown


class Registry(Mapping[str, Any]):
    """A name alone never imports anything. Only a package that is installed can offer one, through an entry point.

    Args:
        kind: "pool" or "loss".
        group: Of the entry points.
        check: Raises if a class cannot have that name, or is not of this kind.
    """

    def __init__(self, kind: str, group: str, own: Mapping[str, type], check: Callable[[str, Any], None]) -> None:
        self._kind, self._group, self._own, self._check = kind, group, dict(own), check
        self._added: dict[str, type] = {}

    def _offered(self) -> dict[str, EntryPoint]:
        return {point.name: point for point in entry_points(group=self._group) if point.name not in self._own}

    def add(self, name: str, value: type) -> None:
        """A later class takes the place of an earlier one, as when a notebook's cell runs again."""
        self._check(name, value)
        if name in self._own:
            raise KSPDError(f"The {self._kind} {name!r} is built in. Give yours another name.")
        self._added[name] = value

    def package_of(self, name: str) -> str | None:
        point = None if name in self._own else self._offered().get(name)
        return point.dist.name if point and point.dist else None

    def __iter__(self) -> Iterator[str]:
        return iter({**self._own, **self._added, **self._offered()})

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self._own or name in self._added or name in self._offered())

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            remedy = f"For a {self._kind} of your own, install its package, or call kr.register_{self._kind} first."
            raise KSPDError(f"{unknown(self._kind, name, self)} {remedy}")
        if name not in self._own and name not in self._added:
            try:
                value = self._offered()[name].load()
            except Exception as error:  # Importing runs another package's code, which may raise anything.
                package = self.package_of(name)
                raise KSPDError(f"Cannot load the {self._kind} {name!r} ({error!r}). Reinstall {package}.") from error
            self.add(name, value)
        return self._own.get(name) or self._added[name]
