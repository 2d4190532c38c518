"""Storing a comparison's trials, so that an interrupted comparison can continue.

A trial is one training of one recipe: either a step of the search for a pool's settings, or one of
its seeds. Each finished trial is a JSON file under `trials/` in the comparison's folder.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._console import warn
from .._distributed import Processes
from .._errors import KSPDError, require_format
from .._files import write_text
from .._training import Recipe, differences, experiment_of, require_same, with_overrides
from .folders import require_unclaimed

FORMAT_VERSION = 2
_SETTINGS = "comparison.json"
_REMEDY = "Put them back, or use another --out."

Trial = dict[str, Any]
"""A trial's results, as they are stored in its file."""


def _key(kind: str, recipe: Recipe) -> str:
    experiment = json.dumps(experiment_of(recipe), sort_keys=True)
    digest = hashlib.sha256(experiment.encode()).hexdigest()
    return f"{recipe.model.pool}-{kind}-{digest[:12]}"


@dataclass(frozen=True)
class _Start:
    """The content of `comparison.json`: what the comparison began with.

    Attributes:
        images: The fingerprint of its images.
        given: The recipe keys that the user set. It is empty if the file does not list them.
        scenes: Each training image's scene. Format version 1 held out single images, and has none.
    """

    recipe: Recipe
    images: str
    given: set[str]
    scenes: list[int] | None


class Trials:
    """The finished trials in one folder.

    A stored trial is identified by the recipe inside its file, and by the kind in the file's name.
    The hash in that name is not read, so a later release may compute it differently.

    Args:
        overrides: The recipe keys that the user sets, with their values.
    """

    def __init__(self, folder: Path, overrides: Mapping[str, Any], processes: Processes) -> None:
        self._folder = folder
        self._overrides = overrides
        self._processes = processes
        self._finished: dict[str, Trial] = {}

    def usable_recipe(self, recipe: Recipe) -> Recipe:
        """Returns the recipe to run: `recipe` in a new folder, and otherwise the stored one.

        The built-in recipe may have changed since the comparison began. The user cannot undo that
        with an override, since an overridden key is no longer tuned.

        Raises:
            KSPDError: If the folder contains anything but a comparison with the user's settings.
        """
        if not (self._folder / _SETTINGS).is_file():
            require_unclaimed(self._folder)
            return recipe
        start = self._stored()
        what = f"The comparison in {self._folder}"
        if not start.given <= self._overrides.keys():  # To leave a setting out is to change it.
            require_same(start.recipe, recipe, what, _REMEDY)
            return recipe
        resumed = with_overrides(start.recipe.model_dump(), self._overrides)
        require_same(start.recipe, resumed, what, _REMEDY)
        if changes := differences(resumed, recipe):
            warn(f"{what} keeps the settings that it began with. A new one would differ: {'; '.join(changes)}.")
        return resumed

    def begin(self, recipe: Recipe, images: str, scenes: list[int]) -> list[int] | None:
        """Record the comparison's settings, and load any trials that have finished. Return the scenes to go on with.

        Raises if the folder's comparison began with another recipe, or with data whose fingerprint
        is not `images`.
        """
        kept = self._processes.from_main(self._record, recipe, images, scenes)
        self._finished = self._processes.from_main(self._read_trials)
        return kept

    def result(self, kind: str, recipe: Recipe, work: Callable[[Recipe], Trial]) -> Trial:
        """Returns the stored trial for this recipe, or runs `work` and stores its result.

        Args:
            kind: "search" or "seed".
        """
        key = _key(kind, recipe)
        if key not in self._finished:
            trial = work(recipe) | {"recipe": recipe.model_dump()}

            def write() -> Trial:
                write_text(self._folder / "trials" / f"{key}.json", json.dumps(trial, indent=2))
                return trial

            self._finished[key] = self._processes.from_main(write)
        return self._finished[key]

    def _record(self, recipe: Recipe, images: str, scenes: list[int] | None) -> list[int] | None:
        file = self._folder / _SETTINGS
        if file.is_file():
            self._require_same(recipe, images)
            scenes = self._stored().scenes
        content = {
            "format_version": 1 if scenes is None else FORMAT_VERSION,
            "settings": recipe.model_dump() | {"images": images},
            "given": sorted(self._overrides),
            "scenes": scenes,
        }
        write_text(file, json.dumps(content, indent=2))
        return scenes

    def _read_trials(self) -> dict[str, Trial]:
        finished = {}
        for stored in sorted(self._folder.glob("trials/*.json")):
            try:
                trial = json.loads(stored.read_bytes())
                kind = stored.name.split("-")[-2]  # The name is POOL-KIND-HASH.json.
                finished[_key(kind, Recipe.model_validate(trial["recipe"]))] = trial
            except (ValueError, LookupError, TypeError):
                warn(f"{stored} is damaged, so that trial runs again.")
        return finished

    def _stored(self) -> _Start:
        file = self._folder / _SETTINGS
        try:
            stored = json.loads(file.read_bytes())
            require_format(str(file), stored["format_version"], FORMAT_VERSION)
            images = stored["settings"].pop("images")
            recipe = Recipe.model_validate(stored["settings"])
            return _Start(recipe, images, set(stored.get("given", [])), stored.get("scenes"))
        except (ValueError, LookupError, TypeError) as error:
            raise KSPDError(
                f"{file} is damaged, or a later release wrote it. Restore it, upgrade, or use another --out."
            ) from error

    def _require_same(self, recipe: Recipe, images: str) -> None:
        start = self._stored()
        require_same(start.recipe, recipe, f"The comparison in {self._folder}", _REMEDY)
        if start.images != images:
            raise KSPDError(
                f"The images or labels in {recipe.data.root} are not those that the comparison in "
                f"{self._folder} began with. {_REMEDY}"
            )
