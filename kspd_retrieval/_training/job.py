"""One recipe on one split of the data."""

from pathlib import Path

from .._data import Splits
from .._distributed import Processes
from .._embedding import Cache
from .launch import require_trackers
from .loop import Trainer
from .recipe import Recipe
from .setup import Caches, build_feed, build_model, build_objective
from .svm import fit_svm


class Job:
    """Making one checks the recipe and builds its model, and `run` does the slow work.

    Args:
        caches: Lets jobs with the same frozen front share its outputs.
    """

    def __init__(self, recipe: Recipe, splits: Splits, processes: Processes, caches: Caches | None = None) -> None:
        require_trackers(recipe)
        self.recipe, self.splits, self.model = recipe, splits, build_model(recipe, splits)
        self.feed, self._cut = build_feed(self.model, recipe, processes, {} if caches is None else caches)
        self._objective = None if recipe.train.method == "svm" else build_objective(self.feed, recipe, splits)

    def run(self, folder: Path | None = None, descriptors: Cache | None = None) -> list[dict[str, float]]:
        """Train `model`, with checkpoints in `folder`. Returns a row of figures for each epoch."""
        if self._objective is None:
            fit_svm(self.feed, self.splits.train)
            return []
        trainer = self.trainer(folder)
        trainer.prepare(descriptors)
        return trainer.train().history

    def trainer(self, folder: Path | None = None) -> Trainer:
        assert self._objective is not None, "The svm method takes no gradient steps."
        objective, per_class = self._objective
        return Trainer(objective, self._cut, self.recipe, self.splits, per_class, folder)
