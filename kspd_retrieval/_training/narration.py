"""What a run reports while it trains: its estimated time, and the figures of each epoch."""

import time
from collections.abc import Sequence

from .._console import duration
from .checkpoints import PHASE_NAMES, Progress
from .phases import Phase

_VALIDATION_LABELS = {
    "val top1": "validation accuracy",
    "val recall@1": "validation recall@1",
    "val map@r": "validation map@r",
}


def estimated_seconds(phases: Sequence[Phase], state: Progress) -> float:
    """Estimate the time that the remaining phases need, by timing one batch."""
    runner = phases[-1].reads
    batch_size = min(runner.batch_size, 4 if runner.processes.device.type == "cpu" else 64)
    for _ in range(2):  # The first run warms up, and only the second is timed.
        start = time.perf_counter()
        runner.encode(runner.blank(batch_size), ["descriptor"])["descriptor"].sum().item()
    seconds_per_image = (time.perf_counter() - start) / batch_size
    seconds_per_pass = seconds_per_image * len(phases[-1].examples) / runner.processes.count

    passes = sum(phase.passes for phase in phases)
    first = phases[0]
    if first.stage == state.stage and first.steps:  # A resumed run has done part of this phase.
        passes -= first.passes * state.step / (first.epochs * first.steps)
    return seconds_per_pass * passes


def epoch_figures(phase: Phase, state: Progress, validated: dict[str, float]) -> dict[str, float]:
    """The mean of each term of the loss, the validation figures, and the pool's learned θ and α."""
    figures = {name: total / phase.steps for name, total in state.sums.items()}
    figures |= {f"val {name}": value for name, value in validated.items()}
    if phase.steps:
        for name in ("theta", "alpha"):
            value = getattr(phase.objective.model.global_pool, name, None)
            if value is not None:
                figures[name] = value.item()
    return figures


def epoch_line(phase: Phase, epoch: int, figures: dict[str, float], seconds: float) -> str:
    """The progress line for an epoch (counted from 0) that took `seconds`, or for a fit.

    It leaves out the separate terms of the loss, θ and α, which the run's report plots.
    """
    title = PHASE_NAMES[phase.stage].capitalize()
    shown = []
    if "loss" in figures:
        shown.append(f"loss {figures['loss']:.4g}")
    for name, label in _VALIDATION_LABELS.items():
        if name in figures:
            shown.append(f"{label} {figures[name]:.1%}")
    summary = ", ".join(shown) or "done"
    if not phase.steps:
        return f"{title}: {summary}"

    line = f"{title}, epoch {epoch + 1}/{phase.epochs}: {summary}"
    seconds_left = seconds * (phase.epochs - epoch - 1)
    if seconds_left >= 1:
        line += f" ({duration(seconds_left)} left in this phase)"
    return line
