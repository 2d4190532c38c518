"""Reading a recipe from TOML, through what it extends and what the user overrides."""

import functools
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

_TEXT_KEYS = ("data.root", "model.backbone", "description")
# These change where and how fast a run computes, and not what. The data's content is checked elsewhere.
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
# What the shipped recipes have gained since release 0.1.0.
_LATER_VALUES = {"model.head": "joined", "train.lr": "auto", "train.layer_decay": "auto"}


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merged(base[key], value) if both else value
    return merged


def find_recipe(recipe: StrPath, beside: Path = Path()) -> Path:
    names = shipped("recipes")
    if isinstance(recipe, str) and recipe in names:
        return names[recipe]
    absolute(recipe)  # It refuses what is no path.
    if (file := absolute(beside / Path(recipe).expanduser())).is_file():
        return file
    raise KSPDError(f"{unknown('recipe', str(recipe), names)} Or give the path of a TOML file.")


def _read(file: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    if file in children:
        raise KSPDError(f"{file} extends itself, through {children[-1].name}. Take one `extends` out.")
    try:
        settings = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise KSPDError(f"{file} is not UTF-8 text. Save it again as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise KSPDError(
            f"{file} is not valid TOML: {error}. Text goes in straight quotes, a Windows path in 'single' ones, "
            "and true and false in lower case."
        ) from None
    require_format(f"The recipe {file}", settings.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    if (parent := settings.pop("extends", None)) is None:
        return settings
    return _merged(_read(find_recipe(str(parent), file.parent), (*children, file)), settings)


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` words. A value is TOML where it can be, and text otherwise."""
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if not equals or not key:
            raise KSPDError(f"{word!r} is not a setting. Write KEY=VALUE with no spaces, as in data.root=photos.")
        try:
            value = tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
        except tomllib.TOMLDecodeError:
            value = float(text) if re.fullmatch(r"-?(\.\d+|\d+\.)", text) else text
        overrides[key] = text if key in _TEXT_KEYS and not isinstance(value, str) else value
    return overrides


def _explain(error: ValidationError) -> KSPDError:
    first = error.errors()[0]
    key = ".".join(
        str(part) for part in first["loc"] if "[" not in str(part) and not str(part).startswith("constrained-")
    )
    if first["type"] != "extra_forbidden":
        return KSPDError(f"The recipe's {key} is {first['input']!r}: {first['msg'].removeprefix('Value error, ')}.")
    keys = [name for name, _ in flattened(Recipe().model_dump())]
    if len(first["loc"]) > 3:
        keys = [f"{key.rpartition('.')[0]}.{name}" for name in MetricLoss.model_fields]
    if isinstance(first["input"], Mapping):
        key = next(flattened(first["input"], f"{key}."), (key,))[0]
    # A key in the wrong section, or in none, is the commonest slip.
    elsewhere = [name for name in keys if name.rpartition(".")[2] == key.rpartition(".")[2]]
    if elsewhere:
        return KSPDError(f"Unknown recipe key {key!r}. Did you mean {elsewhere[0]!r}?")
    return unknown("recipe key", key, keys)


def with_overrides(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> Recipe:
    for key, value in flattened(overrides):
        plain: Any = os.fspath(value) if isinstance(value, os.PathLike) else value
        settings = _merged(settings, functools.reduce(lambda inner, name: {name: inner}, key.split(".")[::-1], plain))
    try:
        return Recipe.model_validate(settings)
    except ValidationError as error:
        raise _explain(error) from None


def load_recipe(recipe: StrPath, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """A shipped recipe's name or a file, with `overrides` such as `{"data.root": "photos"}` on top."""
    if not isinstance(overrides, Mapping | None):
        raise KSPDError(f"overrides takes keys with values, such as {{'train.epochs': 2}}, not {overrides!r}.")
    return with_overrides(_read(find_recipe(recipe)), overrides or {})


def with_data(overrides: Mapping[str, Any] | None, data: Data) -> dict[str, Any]:
    """The overrides, with the keys that name `data` and say how to read it."""
    choices = {"columns": dict(data.columns), "depth": data.depth, "drop_copies": data.drop_copies}
    keys = {f"data.{key}": value for key, value in choices.items() if value}
    return {**(overrides or {}), **keys, "data.root": str(absolute(data))}


def as_toml(recipe: Recipe) -> str:
    return tomli_w.dumps(recipe.model_dump(exclude_none=True))


def experiment_of(recipe: Recipe) -> dict[str, Any]:
    """The keys that shape the result and are not at their defaults. So a key that a release adds changes nothing."""
    settings = flattened(recipe.model_dump(exclude_defaults=True))
    experiment = {key: value for key, value in settings if key not in _FREE_KEYS and value != {}}
    return experiment | {"loss.metric": sorted(recipe.loss.metric)}  # A loss may have defaults for all its keys.


def as_begun(earlier: Recipe, now: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """`now`, for going on with a run that began as `earlier`: a shipped recipe's newer values yield to the run's."""
    old, new, given = (
        dict(flattened(earlier.model_dump())),
        dict(flattened(now.model_dump())),
        dict(flattened(overrides)),
    )
    kept = {key: old[key] for key, value in _LATER_VALUES.items() if new[key] == value and key not in given}
    return with_overrides(now.model_dump(), kept)


def require_same(earlier: Recipe, now: Recipe, what: str, remedy: str) -> None:
    """Refuse to go on under other settings. A key that `earlier` was stored without counts as its default."""
    old, new = dict(flattened(earlier.model_dump())), dict(flattened(now.model_dump()))
    if changed := [key for key in old | new if old.get(key) != new.get(key) and key not in _FREE_KEYS]:
        differences = "; ".join(f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in changed)
        raise KSPDError(f"{what} was started with other settings: {differences}. {remedy}")
