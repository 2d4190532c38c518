"""Turning evaluations into figures that say what they were measured on, and how uncertain they are."""

from collections.abc import Sequence

import numpy as np

from .._console import warn
from .._data import Sample, classes_of, share_scenes
from .._embedding import some_of
from .._reports import Figures, counted
from .._search import Evaluation, estimate

_QUERIES_CHECKED = 2048
_OTHERS_CHECKED = 6000


def warn_of_shared_scenes(queries: Sequence[Sample], others: Sequence[Sample], kind: str) -> None:
    """Warn if DATA has put one scene on both sides of a split. A large set is judged by some of its classes."""
    classes = classes_of(others)
    chosen = set(some_of(classes, max(2, _OTHERS_CHECKED * len(classes) // max(1, len(others)))))
    others = [sample for sample in others if sample.label in chosen][:_OTHERS_CHECKED]
    paths = {sample.path for sample in others}
    queries = [sample for sample in queries if sample.label in chosen and not sample.role and sample.path not in paths]
    is_shared = share_scenes(some_of(queries, _QUERIES_CHECKED), others)
    if is_shared.any() and is_shared.mean() >= 0.02:
        warn(
            f"About {is_shared.mean():.0%} of the {kind} are from the same scenes as training or gallery images, "
            "so their figures are too good. Measure on photographs of another day or place."
        )


def figures_of(evaluations: Sequence[Evaluation], kind: str, scenes: np.ndarray, remark: str = "") -> Figures:
    """Join the evaluations of different queries.

    Args:
        kind: What the queries are, such as "test images".
        scenes: The scene of each of them.
        remark: Ends the sentence on what was measured.
    """
    outcomes = {
        name: np.concatenate([each.outcomes.get(name, np.full(len(each.queries), np.nan)) for each in evaluations])
        for name in dict.fromkeys(name for evaluation in evaluations for name in evaluation.outcomes)
    }
    is_counted = ~np.isnan(list(outcomes.values())).all(0)
    values: dict[str, float] = {name: float(np.nanmean(each)) for name, each in outcomes.items()}
    if ranked := sum(int(evaluation.metrics.get("queries", 0)) for evaluation in evaluations):
        values["queries"] = ranked
    values["skipped"] = sum(int(evaluation.metrics.get("skipped", 0)) for evaluation in evaluations)
    basis = f"Measured on {counted(int(is_counted.sum()), len(np.unique(scenes[is_counted])), kind)}{remark}."
    return Figures(values, {name: estimate(each, scenes) for name, each in outcomes.items()}, basis)
