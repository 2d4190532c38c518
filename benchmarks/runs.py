"""Training runs that are held in memory, and share the outputs of their frozen stages."""

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np

from kspd_retrieval._data import Splits
from kspd_retrieval._distributed import Processes
from kspd_retrieval._search import paired_difference
from kspd_retrieval._search.metrics import Ranking
from kspd_retrieval._training import Caches, Job, load_recipe, parse_overrides, read_splits
from kspd_retrieval._workflows.train import final_evaluation

FROZEN = {"data.augment": "none", "train.head_epochs": 3, "train.epochs": 0, "train.trained_stages": 0}

_caches = Caches()


def given_settings(description: str | None) -> dict[str, Any]:
    """The command line's `DATA [KEY=VALUE ...]`, as recipe keys."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data")
    parser.add_argument("settings", nargs="*", help="KEY=VALUE")
    arguments = parser.parse_args()
    return parse_overrides(arguments.settings) | {"data.root": arguments.data}


def job_of(recipe: str, settings: Mapping[str, Any], chooses: bool = True) -> Job:
    """Create a job that trains on the whole train split. Its choice of layers and focus uses the labels."""
    resolved = load_recipe(recipe, settings)
    return (Job.chosen if chooses else Job)(resolved, read_splits(resolved), Processes.single(None), _caches)


def metrics_of(job: Job) -> dict[str, float]:
    evaluation = final_evaluation(job.runner, job.splits, Splits([], [], []))
    assert evaluation is not None, "The data has no test split."
    return evaluation.metrics


def percent(share: float) -> str:
    return f"{100 * share:.1f}"


def lead(ours: Ranking, theirs: Ranking, metric: str) -> str:
    """Format a lead in percentage points, with its 95% confidence interval."""
    gain = paired_difference(ours.outcomes[metric], theirs.outcomes[metric], np.arange(len(ours.matches)))
    return f"{100 * gain.mean:+.1f} [{100 * gain.low:+.1f}, {100 * gain.high:+.1f}]"
