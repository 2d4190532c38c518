"""Training: recipes, losses, the loop and its checkpoints.

Start reading at `job.py`, which builds a model from a recipe. `plan.py` turns the recipe into a
list of phases, and `loop.py` runs them. No other package imports pytorch-metric-learning.
"""

from .checkpoints import PHASE_NAMES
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

__all__ = [
    "PHASE_NAMES",
    "Caches",
    "Job",
    "Recipe",
    "as_toml",
    "build_model",
    "choice_for",
    "differences",
    "experiment_of",
    "find_recipe",
    "load_recipe",
    "parse_overrides",
    "read_splits",
    "register_loss",
    "require_same",
    "scenes_of_training",
    "with_data",
    "with_overrides",
    "without_unreadable",
]
