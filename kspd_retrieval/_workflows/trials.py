"""A comparison's folder. Each finished trial is a file in it, which is all that resuming needs."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .._console import warn
from .._distributed import Processes
from .._errors import KSPDError, require_format
from .._files import write_text
from .._training import Recipe, as_begun, experiment_of, require_same
from .folders import require_unclaimed

FORMAT_VERSION = 1
_SETTINGS = "comparison.json"

Trial = dict[str, Any]


def _key(kind: str, recipe: Recipe) -> str:
    digest = hashlib.sha256(json.dumps(experiment_of(recipe), sort_keys=True).encode()).hexdigest()
    return f"{recipe.model.pool}-{kind}-{digest[:12]}"


class Trials:
    """A trial is known by the recipe that its file holds. The file's name is only for people."""

    def __init__(self, folder: Path, processes: Processes) -> None:
        self._folder, self._processes = folder, processes
        self._finished: dict[str, Trial] = {}

    def usable_recipe(self, recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
        """The recipe to go on with. Refuses a folder that holds anything but a comparison."""
        if not (self._folder / _SETTINGS).is_file():
            require_unclaimed(self._folder)
            return recipe
        return as_begun(self._stored()[0], recipe, overrides)

    def begin(self, recipe: Recipe, images: str) -> None:
        """Start the folder, or read it if it is of this recipe and of the data with the fingerprint `images`."""
        self._finished = self._processes.from_main(lambda: self._open(recipe, images))

    def result(self, kind: str, recipe: Recipe, work: Callable[[Recipe], Trial]) -> Trial:
        """What `work` gave for this recipe, now or in an earlier call. `kind` is "search" or "seed"."""
        key = _key(kind, recipe)
        if key not in self._finished:
            trial = work(recipe) | {"recipe": recipe.model_dump()}

            def write() -> Trial:
                write_text(self._folder / "trials" / f"{key}.json", json.dumps(trial, indent=2))
                return trial

            self._finished[key] = self._processes.from_main(write)
        return self._finished[key]

    def _open(self, recipe: Recipe, images: str) -> dict[str, Trial]:
        file = self._folder / _SETTINGS
        if file.is_file():
            self._require_same(recipe, images)
        settings = recipe.model_dump() | {"images": images}
        write_text(file, json.dumps({"format_version": FORMAT_VERSION, "settings": settings}, indent=2))

        finished = {}
        for stored in sorted(self._folder.glob("trials/*.json")):
            try:
                trial = json.loads(stored.read_bytes())
                finished[_key(stored.name.split("-")[-2], Recipe.model_validate(trial["recipe"]))] = trial
            except (ValueError, LookupError, TypeError):
                warn(f"{stored} is damaged, so that trial runs again.")
        return finished

    def _stored(self) -> tuple[Recipe, str]:
        """The recipe that the comparison began with, and the fingerprint of its images."""
        file = self._folder / _SETTINGS
        try:
            stored = json.loads(file.read_bytes())
            require_format(str(file), stored["format_version"], FORMAT_VERSION)
            images = stored["settings"].pop("images")
            return Recipe.model_validate(stored["settings"]), images
        except (ValueError, LookupError, TypeError) as error:
            raise KSPDError(
                f"{file} is damaged, or a later release wrote it. Restore it, upgrade, or use another --out."
            ) from error

    def _require_same(self, recipe: Recipe, images: str) -> None:
        earlier, earlier_images = self._stored()
        require_same(earlier, recipe, f"The comparison in {self._folder}", "Use another --out.")
        if earlier_images != images:
            raise KSPDError(
                f"The images or labels in {recipe.data.root} are not those that the comparison in {self._folder} "
                "began with. Put them back, or use another --out."
            )
