"""Each pool's lead over the best baseline, from what the trials of a comparison kept of every query."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np

from .._data import Sample
from .._pooling import BASELINES
from .._reports import SHOWN_METRICS, Lead, PoolRow
from .._search import Evaluation, paired_difference
from .trials import Trial


def outcomes_of(evaluation: Evaluation, images: Sequence[Sample]) -> dict[str, list[float | None]]:
    """For a trial's file: each shown metric for each of the images, or None for one that was no counted query."""
    outcomes = {}
    for name in evaluation.outcomes.keys() & SHOWN_METRICS:
        values = zip(evaluation.queries, evaluation.outcomes[name].tolist(), strict=True)
        by_path = {query.path: round(value, 6) for query, value in values if not np.isnan(value)}
        outcomes[name] = [by_path.get(image.path) for image in images]
    return outcomes


def _over_seeds(trials: Sequence[Trial], name: str) -> np.ndarray:
    values = np.array([trial["outcomes"][name] for trial in trials], float)
    return np.ma.masked_invalid(values).mean(0).filled(np.nan)


def with_leads(rows: Sequence[PoolRow], trials: Mapping[str, Sequence[Trial]]) -> list[PoolRow]:
    """The rows, with a lead for each pool that is no baseline. `trials` has each pool's seeds."""
    baselines = [row for row in rows if row.pool in BASELINES]

    def leads_of(row: PoolRow) -> dict[str, Lead]:
        leads = {}
        for name in filter(row.means.__contains__, SHOWN_METRICS):
            best = max(baselines, key=lambda baseline: baseline.means[name])
            ours, theirs = trials[row.pool], trials[best.pool]
            if all("outcomes" in trial for trial in (*ours, *theirs)):  # Release 0.1.0 kept only the means.
                difference = paired_difference(_over_seeds(ours, name), _over_seeds(theirs, name))
                leads[name] = Lead(best.pool, **asdict(difference))
        return leads

    return [replace(row, leads=leads_of(row)) if baselines and row.pool not in BASELINES else row for row in rows]
