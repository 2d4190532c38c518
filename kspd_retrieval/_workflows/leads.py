"""Computing each pool's lead over the best baseline pool in a comparison.

A trial stores its outcomes: the value of each metric for each query. Pairing two pools' outcomes
query by query gives the confidence interval of their difference.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np

from .._data import Sample
from .._pooling import BASELINES
from .._reports import SHOWN_METRICS, Lead, PoolRow
from .._search import Evaluation, paired_difference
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
            leads[name] = Lead(best.pool, **asdict(paired_difference(ours, theirs)))
    return leads


def with_leads(rows: Sequence[PoolRow], trials: Mapping[str, Sequence[Trial]]) -> list[PoolRow]:
    """Returns the rows, with leads added for each pool that is not a baseline.

    Args:
        trials: For each pool, one trial for each seed.
    """
    baselines = [row for row in rows if row.pool in BASELINES]
    completed = []
    for row in rows:
        if baselines and row.pool not in BASELINES:
            row = replace(row, leads=_leads(row, baselines, trials))
        completed.append(row)
    return completed
