"""Looks up pools and losses by name: built in, registered, or offered by another package."""

from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from ._errors import KSPDError, unknown


class Registry(Mapping[str, Any]):
    """A mapping from names to classes. An unknown name raises KSPDError.

    A name is never taken for a module to import, so a stored model cannot make us run other code.
    Only an installed package can offer a class, through an entry point.

    Args:
        kind: "pool" or "loss", for messages.
        group: The group of the entry points.
        own: The built-in classes.
        check: It takes a name and a class, and raises if they cannot be registered.
    """

    def __init__(
        self,
        kind: str,
        group: str,
        own: Mapping[str, type],
        check: Callable[[str, Any], None],
    ) -> None:
        self._kind = kind
        self._group = group
        self._own = dict(own)
        self._check = check
        self._added: dict[str, type] = {}

    def _offered(self) -> dict[str, EntryPoint]:
        """Return the entry points of installed packages. They cannot replace a built-in class."""
        points = entry_points(group=self._group)
        return {point.name: point for point in points if point.name not in self._own}

    def add(self, name: str, value: type) -> None:
        """Register a class. It replaces an earlier one, as when a notebook's cell runs again."""
        self._check(name, value)
        if name in self._own:
            raise KSPDError(f"The {self._kind} {name!r} is built in. Give yours another name.")
        self._added[name] = value

    def package_of(self, name: str) -> str | None:
        """Return the name of the installed package that offers this class, if one does."""
        if name in self._own:
            return None
        point = self._offered().get(name)
        return point.dist.name if point and point.dist else None

    def __iter__(self) -> Iterator[str]:
        return iter({**self._own, **self._added, **self._offered()})

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        return name in self._own or name in self._added or name in self._offered()

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KSPDError(
                f"{unknown(self._kind, name, self)} For a {self._kind} of your own, "
                f"install its package, or call kr.register_{self._kind} first."
            )
        if name in self._own:
            return self._own[name]
        if name not in self._added:
            self.add(name, self._load(name))
        return self._added[name]

    def _load(self, name: str) -> Any:
        try:
            return self._offered()[name].load()
        except Exception as error:  # Another package's code may raise anything on import.
            raise KSPDError(
                f"Cannot load the {self._kind} {name!r} ({error!r}). Reinstall {self.package_of(name)}."
            ) from error
