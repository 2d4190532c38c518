"""A job: the training of one model, from one recipe, on one set of splits."""

from pathlib import Path
from typing import Self

from .._data import Splits, Transform
from .._distributed import Processes
from .._embedding import Cache, Choice, Runner, cached
from .examples import Examples
from .keeping import Keeper
from .loop import Loop
from .phases import Phase
from .plan import plan
from .rates import with_rates
from .recipe import Recipe
from .setup import Caches, build_model, build_objective, build_runner, choice_for, images_per_class
from .svm import fit_svm
from .trackers import Log, no_log, require_trackers
from .validation import Validation


class Job:
    """Creating a job checks the recipe and builds the model. `run` does the slow work.

    Args:
        caches: Lets jobs with the same frozen backbone layers share those layers' outputs.
        transform: The user's own transform, which is applied to each random crop.
        choice: What `choice_for` returned. Without it, the head has the usual layers and focus.

    Attributes:
        model: The model, which `run` trains in place.
        recipe: The recipe, with each "auto" rate replaced by a number.
        runner: Computes the model's outputs for the job's images.
    """

    def __init__(
        self,
        recipe: Recipe,
        splits: Splits,
        processes: Processes,
        caches: Caches | None = None,
        transform: Transform | None = None,
        choice: Choice | None = None,
    ) -> None:
        require_trackers(recipe)
        if caches is None:
            caches = Caches()
        self.splits = splits
        self.model = build_model(recipe, splits, choice)
        self.recipe = with_rates(recipe, self.model)
        self.runner = build_runner(self.model, recipe, splits, processes, caches, transform)
        self._objective = None
        if recipe.train.method != "svm":
            self._objective = build_objective(self.model, recipe, splits)
            self._per_class = images_per_class(self._objective, recipe, splits)

    @classmethod
    def chosen(cls, recipe: Recipe, splits: Splits, processes: Processes, caches: Caches) -> Self:
        """Make the recipe's choices, which runs the backbone, and create the job."""
        return cls(recipe, splits, processes, caches, choice=choice_for(recipe, splits, processes, caches))

    def run(
        self,
        folder: Path | None = None,
        descriptors: Cache | None = None,
        log: Log = no_log,
    ) -> list[dict[str, float]]:
        """Train `model`, and return the history: one row of figures for each epoch.

        Args:
            folder: Where to keep checkpoints. Without one, the job saves nothing, prints no
                epoch's figures, and ends with the last weights rather than the best.
            descriptors: See `plan`.
        """
        if self._objective is None:
            fit_svm(self.runner, self.splits.train)
            return []
        return self.run_phases(self.phases(descriptors), folder, log)

    def describing(self, descriptors: Cache) -> Runner:
        """A runner that computes each view's descriptor once. The pools must not change meanwhile."""
        views = len(self.recipe.views_of(self.splits.train)) + len(self.splits.val)
        if not self.recipe.train.cache or self.model.joins_orders:
            return self.runner
        return cached(self.runner, ["descriptor"], descriptors, views)

    def validation_score(self) -> float:
        return Validation(self.splits, self.model.classes)(self.runner).get("score", 0.0)

    def phases(self, descriptors: Cache | None = None) -> list[Phase]:
        """The phases that `run` would run."""
        assert self._objective is not None, "The svm method has no phases."
        examples = Examples(self.splits.train, self.recipe, self._per_class)
        return plan(self.recipe, self._objective, examples, self.runner, descriptors)

    def run_phases(self, phases: list[Phase], folder: Path | None = None, log: Log = no_log) -> list[dict[str, float]]:
        """Like `run`, for the given phases only. It empties the list."""
        processes = self.runner.processes
        keeper = Keeper(phases[0].objective, processes, folder)
        validation = Validation(self.splits, self.model.classes)
        return Loop(keeper, validation, log).run(phases).history
