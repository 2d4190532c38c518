"""Training: recipes, losses, the loop and its checkpoints.

Start reading at `job.py`, which builds a model from a recipe. `plan.py` turns the recipe into a
list of phases, and `loop.py` runs them. No other package imports pytorch-metric-learning.
"""

from .checkpoints import PHASE_NAMES
from .going_on import going_on, validation_of_start, without_learned_validation
from .job import Job
from .losses import register_loss
from .recipe import Recipe
from .recipe_files import (
    as_toml,
    differences,
    experiment_of,
    find_recipe,
    load_recipe,
    parse_overrides,
    require_same,
    with_data,
    with_overrides,
)
from .setup import Caches, build_model, choice_for, read_splits, scenes_of_training, without_unreadable
from .trackers import Log, tracking

__all__ = [
    "PHASE_NAMES",
    "Caches",
    "Job",
    "Log",
    "Recipe",
    "as_toml",
    "build_model",
    "choice_for",
    "differences",
    "experiment_of",
    "find_recipe",
    "going_on",
    "load_recipe",
    "parse_overrides",
    "read_splits",
    "register_loss",
    "require_same",
    "scenes_of_training",
    "tracking",
    "validation_of_start",
    "with_data",
    "with_overrides",
    "without_learned_validation",
    "without_unreadable",
]
