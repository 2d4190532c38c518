"""Storing a comparison's trials, so that an interrupted comparison can continue.

A trial is one training of one recipe: either a step of the search for a pool's settings, or one of
its seeds. Each finished trial is a JSON file under `trials/` in the comparison's folder.
"""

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
"""A trial's results, as they are stored in its file."""


def _key(kind: str, recipe: Recipe) -> str:
    experiment = json.dumps(experiment_of(recipe), sort_keys=True)
    digest = hashlib.sha256(experiment.encode()).hexdigest()
    return f"{recipe.model.pool}-{kind}-{digest[:12]}"


class Trials:
    """The finished trials in one folder.

    A stored trial is identified by the recipe inside its file, and by the kind in the file's name.
    The hash in that name is not read, so a later release may compute it differently.
    """

    def __init__(self, folder: Path, processes: Processes) -> None:
        self._folder = folder
        self._processes = processes
        self._finished: dict[str, Trial] = {}

    def usable_recipe(self, recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
        """Returns the recipe to run. Raises if the folder contains anything but a comparison."""
        if not (self._folder / _SETTINGS).is_file():
            require_unclaimed(self._folder)
            return recipe
        earlier, _ = self._stored()
        return as_begun(earlier, recipe, overrides)

    def begin(self, recipe: Recipe, images: str) -> None:
        """Record the comparison's settings, and load any trials that have finished.

        Raises if the folder's comparison began with another recipe, or with data whose fingerprint
        is not `images`.
        """
        self._finished = self._processes.from_main(lambda: self._open(recipe, images))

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

    def _open(self, recipe: Recipe, images: str) -> dict[str, Trial]:
        file = self._folder / _SETTINGS
        if file.is_file():
            self._require_same(recipe, images)
        settings = recipe.model_dump() | {"images": images}
        content = {"format_version": FORMAT_VERSION, "settings": settings}
        write_text(file, json.dumps(content, indent=2))

        finished = {}
        for stored in sorted(self._folder.glob("trials/*.json")):
            try:
                trial = json.loads(stored.read_bytes())
                kind = stored.name.split("-")[-2]  # The name is POOL-KIND-HASH.json.
                finished[_key(kind, Recipe.model_validate(trial["recipe"]))] = trial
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
                f"The images or labels in {recipe.data.root} are not those that the comparison in "
                f"{self._folder} began with. Put them back, or use another --out."
            )
