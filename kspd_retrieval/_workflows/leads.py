"""Computing each pool's intervals in a comparison, and its lead over the best baseline pool.

A trial stores its outcomes: the value of each metric for each query. Pairing two pools' outcomes
query by query gives the confidence interval of their difference.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np

from .._data import Sample
from .._pooling import BASELINES
from .._reports import SHOWN_METRICS, Lead, PoolRow
from .._search import Evaluation, estimate, paired_difference
from .trials import Trial


def outcomes_of(evaluation: Evaluation, images: Sequence[Sample]) -> dict[str, list[float | None]]:
    """Each shown metric's value for each of `images`, or None if it was not counted as a query."""
    outcomes = {}
    for name in evaluation.outcomes.keys() & SHOWN_METRICS:
        values = zip(evaluation.queries, evaluation.outcomes[name].tolist(), strict=True)
        by_path = {query.path: round(value, 6) for query, value in values if not np.isnan(value)}
        outcomes[name] = [by_path.get(image.path) for image in images]
    return outcomes


def _mean_over_seeds(trials: Sequence[Trial], name: str) -> np.ndarray:
    """Each image's mean outcome over the trials in which it was a query, or NaN if in none."""
    values = np.array([trial["outcomes"][name] for trial in trials], float)
    return np.ma.masked_invalid(values).mean(0).filled(np.nan)


def _leads(
    row: PoolRow,
    baselines: Sequence[PoolRow],
    trials: Mapping[str, Sequence[Trial]],
    scenes: np.ndarray,
) -> dict[str, Lead]:
    """For each metric, the pool's lead over the baseline that is best in that metric."""
    leads = {}
    for name in SHOWN_METRICS:
        if name not in row.means:
            continue
        best = max(baselines, key=lambda baseline: baseline.means[name])
        # The trials that release 0.1.0 stored have no outcomes.
        if all("outcomes" in trial for trial in (*trials[row.pool], *trials[best.pool])):
            ours = _mean_over_seeds(trials[row.pool], name)
            theirs = _mean_over_seeds(trials[best.pool], name)
            leads[name] = Lead(over=best.pool, **asdict(paired_difference(ours, theirs, scenes)))
    return leads


def measured_in(trials: Sequence[Trial], count: int) -> np.ndarray:
    """Which of the `count` images were a query in any of the trials."""
    outcomes = [values for trial in trials for values in trial.get("outcomes", {}).values()]
    return ~np.isnan(np.array(outcomes or [[0] * count], float)).all(0)


def with_leads(rows: Sequence[PoolRow], trials: Mapping[str, Sequence[Trial]], scenes: np.ndarray) -> list[PoolRow]:
    """Returns the rows, with intervals added, and leads for each pool that is not a baseline.

    Args:
        trials: For each pool, one trial for each seed.
        scenes: The scene of each image that the trials have outcomes for.
    """
    baselines = [row for row in rows if row.pool in BASELINES]
    completed = []
    for row in rows:
        if all("outcomes" in trial for trial in trials[row.pool]):
            outcomes = {name: _mean_over_seeds(trials[row.pool], name) for name in SHOWN_METRICS if name in row.means}
            row = replace(row, intervals={name: estimate(values, scenes) for name, values in outcomes.items()})
        if baselines and row.pool not in BASELINES:
            row = replace(row, leads=_leads(row, baselines, trials, scenes))
        completed.append(row)
    return completed
