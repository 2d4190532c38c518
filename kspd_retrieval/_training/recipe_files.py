"""Loading a recipe from TOML, with its parents and the user's overrides, and comparing recipes."""

import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from .._data import Data
from .._errors import KSPDError, require_format, unknown
from .._files import StrPath, absolute, shipped
from .recipe import FORMAT_VERSION, MetricLoss, Recipe

# On the command line these keys take text, even if it looks like a number, as in data.root=2024.
_TEXT_KEYS = ("data.root", "model.backbone", "train.start_from", "description")
# A resumed run may change these keys, because they do not affect its result. `data.root` may move,
# since the images' names and labels are checked separately.
_FREE_KEYS = (
    "description",
    "data.root",
    "data.workers",
    "train.cache",
    "train.compile",
    "train.grad_checkpointing",
    "train.micro_batch_size",
    "train.trackers",
)


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values of nested tables under dotted keys, such as ("train.epochs", 2)."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` with `changes` applied. Nested tables are merged, not replaced."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(base.get(key), Mapping):
            merged[key] = _merged(base[key], value)
        else:
            merged[key] = value
    return merged


def find_recipe(recipe: StrPath, beside: Path = Path()) -> Path:
    """The file of a shipped recipe's name, or of a path relative to the folder `beside`."""
    names = shipped("recipes")
    if isinstance(recipe, str) and recipe in names:
        return names[recipe]
    absolute(recipe)  # This raises a clear error if `recipe` is not a path at all.
    file = absolute(beside / Path(recipe).expanduser())
    if file.is_file():
        return file
    raise KSPDError(f"{unknown('recipe', str(recipe), names)} Or give the path of a TOML file.")


def _read(file: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Read a recipe, merged over those that it extends. `children` are the files that extend it."""
    if file in children:
        child = children[-1].name
        raise KSPDError(f"{file} extends itself, through {child}. Remove one `extends` line.")
    try:
        settings = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise KSPDError(f"{file} is not UTF-8 text. Save it again as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise KSPDError(
            f"{file} is not valid TOML: {error}. Put text in straight quotes, "
            "put a Windows path in 'single' quotes, and write true and false in lower case."
        ) from None
    version = settings.get("format_version", FORMAT_VERSION)
    require_format(f"The recipe {file}", version, FORMAT_VERSION)
    parent = settings.pop("extends", None)
    if parent is None:
        return settings
    inherited = _read(find_recipe(str(parent), file.parent), (*children, file))
    return _merged(inherited, settings)


def _parse_value(text: str) -> Any:
    """Read `text` as a TOML value if possible, and otherwise return it unchanged."""
    if text in ("True", "False"):
        return text == "True"
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if re.fullmatch(r"-?(\.\d+|\d+\.)", text):  # TOML rejects numbers such as .5 and 5.
            return float(text)
        return text


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """Turn the command line's `KEY=VALUE` words into overrides for `load_recipe`."""
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if not equals or not key:
            raise KSPDError(f"{word!r} is not a setting. Write KEY=VALUE with no spaces, as in data.root=photos.")
        value = _parse_value(text)
        if key in _TEXT_KEYS and not isinstance(value, str):
            value = text
        overrides[key] = value
    return overrides


def _explain(error: ValidationError) -> KSPDError:
    """Turn pydantic's first complaint into an error that names the recipe's key."""
    first = error.errors()[0]
    # For a union, pydantic adds the name of a type to the location. That is not part of the key.
    location = [str(part) for part in first["loc"]]
    parts = [part for part in location if "[" not in part and not part.startswith("constrained-")]
    key = ".".join(parts)
    if first["type"] != "extra_forbidden":
        reason = first["msg"].removeprefix("Value error, ")
        return KSPDError(f"The recipe's {key} is {first['input']!r}: {reason}.")

    if len(location) > 3:  # Only loss.metric.NAME.KEY is nested this deeply.
        table = key.rpartition(".")[0]
        valid_keys = [f"{table}.{name}" for name in MetricLoss.model_fields]
    else:
        valid_keys = list(_flat_settings(Recipe()))
    if isinstance(first["input"], Mapping) and first["input"]:
        # A whole table is unknown. Its first key allows a better suggestion than its name does.
        key, _ = next(flattened(first["input"], f"{key}."))
    # The commonest mistake is a valid key in the wrong section, or in none.
    last_part = key.rpartition(".")[2]
    for valid_key in valid_keys:
        if valid_key.rpartition(".")[2] == last_part:
            return KSPDError(f"Unknown recipe key {key!r}. Did you mean {valid_key!r}?")
    return unknown("recipe key", key, valid_keys)


def _flat_settings(recipe: Recipe) -> dict[str, Any]:
    return dict(flattened(recipe.model_dump())) | {"train.head_epochs": recipe.head_epochs}


def with_overrides(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> Recipe:
    """Apply `overrides`, whose keys may be dotted, to nested `settings`, and check the result."""
    for key, value in flattened(overrides):
        change: Any = os.fspath(value) if isinstance(value, os.PathLike) else value
        for name in reversed(key.split(".")):
            change = {name: change}
        settings = _merged(settings, change)
    try:
        return Recipe.model_validate(settings)
    except ValidationError as error:
        raise _explain(error) from None


def load_recipe(recipe: StrPath, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load a shipped recipe or a TOML file, with overrides such as `{"data.root": "photos"}`."""
    if not isinstance(overrides, Mapping | None):
        raise KSPDError(f"overrides takes keys with values, such as {{'train.epochs': 2}}, not {overrides!r}.")
    return with_overrides(_read(find_recipe(recipe)), overrides or {})


def with_data(overrides: Mapping[str, Any] | None, data: Data) -> dict[str, Any]:
    """Returns the overrides, plus the keys that say where `data` is and how to read it."""
    choices = {"columns": dict(data.columns) or None, "depth": data.depth, "drop_copies": data.drop_copies}
    keys = {f"data.{key}": value for key, value in choices.items() if value is not None}
    return {**(overrides or {}), **keys, "data.root": str(absolute(data))}


def as_toml(recipe: Recipe) -> str:
    return tomli_w.dumps(recipe.model_dump(exclude_none=True))


def experiment_of(recipe: Recipe) -> dict[str, Any]:
    """The settings that identify an experiment: those that affect the result and are not defaults.

    Because defaults are left out, a key that a later release adds does not change the identity.
    """
    settings = flattened(recipe.model_dump(exclude_defaults=True))
    experiment = {key: value for key, value in settings if key not in _FREE_KEYS and value != {}}
    # The losses are listed by name, since one whose keys all have their defaults would be missed.
    return experiment | {"loss.metric": sorted(recipe.loss.metric)}


def differences(earlier: Recipe, now: Recipe) -> list[str]:
    """Describe each key that affects the result, and in which the recipes differ."""
    old = _flat_settings(earlier)
    new = _flat_settings(now)
    changed = [key for key in old | new if old.get(key) != new.get(key) and key not in _FREE_KEYS]
    return [f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in changed]


def require_same(earlier: Recipe, now: Recipe, what: str, remedy: str) -> None:
    """Raise if the recipes differ in a key that affects the result.

    Args:
        what: The subject of the error's message, such as "The run in runs/photos".
        remedy: The last sentence of that message.
    """
    if changes := differences(earlier, now):
        raise KSPDError(f"{what} was started with other settings: {'; '.join(changes)}. {remedy}")
