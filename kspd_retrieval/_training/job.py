"""One recipe on one split of the data."""

from pathlib import Path

from .._data import Splits, Transform
from .._distributed import Processes
from .._embedding import Cache
from .examples import Examples
from .keeping import Keeper
from .loop import Loop
from .phases import Phase
from .plan import plan
from .rates import with_rates
from .recipe import Recipe
from .setup import Caches, build_model, build_objective, build_runner
from .svm import fit_svm
from .trackers import require_trackers, tracking
from .validation import Validation


class Job:
    """Making one checks the recipe and builds its model, and `run` does the slow work.

    Args:
        caches: Lets jobs with the same frozen front share its outputs.
        transform: The user's own, for each random crop.
    """

    def __init__(
        self,
        recipe: Recipe,
        splits: Splits,
        processes: Processes,
        caches: Caches | None = None,
        transform: Transform | None = None,
    ) -> None:
        require_trackers(recipe)
        self.splits, self.model = splits, build_model(recipe, splits)
        self.recipe = with_rates(recipe, self.model)
        self.runner = build_runner(self.model, recipe, splits, processes, {} if caches is None else caches, transform)
        self._objective = None if recipe.train.method == "svm" else build_objective(self.model, recipe, splits)

    def run(self, folder: Path | None = None, descriptors: Cache | None = None) -> list[dict[str, float]]:
        """Train `model`, with checkpoints in `folder`. Returns a row of figures for each epoch. See `plan`."""
        if self._objective is None:
            fit_svm(self.runner, self.splits.train)
            return []
        return self.run_phases(self.phases(descriptors), folder)

    def phases(self, descriptors: Cache | None = None) -> list[Phase]:
        assert self._objective is not None, "The svm method has no phases."
        objective, per_class = self._objective
        return plan(
            self.recipe, objective, Examples(self.splits.train, self.recipe, per_class), self.runner, descriptors
        )

    def run_phases(self, phases: list[Phase], folder: Path | None = None) -> list[dict[str, float]]:
        processes = self.runner.processes
        keeper, validation = Keeper(phases[0].objective, processes, folder), Validation(self.splits, self.model.classes)
        with tracking(self.recipe, folder if processes.is_main else None) as log:
            return Loop(keeper, validation, log).run(phases).history
