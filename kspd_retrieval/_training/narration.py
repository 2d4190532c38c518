"""What a run tells of itself: how long it will take, and each epoch's figures."""

import time
from collections.abc import Sequence

from .._console import duration
from .checkpoints import Progress
from .phases import Phase


def estimated_seconds(phases: Sequence[Phase], state: Progress) -> float:
    """From one timed batch."""
    runner = phases[-1].reads
    count = min(runner.batch_size, 4 if runner.processes.device.type == "cpu" else 64)
    for _ in range(2):  # The first pass warms up.
        start = time.perf_counter()
        runner.encode(runner.blank(count), ["descriptor"])["descriptor"].sum().item()
    a_pass = (time.perf_counter() - start) / count * len(phases[-1].examples) / runner.processes.count
    passes = sum(phase.passes for phase in phases)
    if phases[0].stage == state.stage and phases[0].steps:
        passes -= phases[0].passes * state.step / (phases[0].epochs * phases[0].steps)
    return a_pass * passes


def epoch_figures(phase: Phase, state: Progress, validated: dict[str, float]) -> dict[str, float]:
    """The mean of each term of the loss, the validation figures, and the pool's learned θ and α."""
    figures = {name: total / phase.steps for name, total in state.sums.items()}
    figures |= {f"val {name}": value for name, value in validated.items()}
    for name in ("theta", "alpha") if phase.steps else ():
        if (value := getattr(phase.objective.model.global_pool, name, None)) is not None:
            figures[name] = value.item()
    return figures


def epoch_line(phase: Phase, epoch: int, figures: dict[str, float], seconds: float) -> str:
    forms = {name: ".1%" if name.startswith("val ") else ".4g" for name in figures if name != "val score"}
    shown = "  ".join(f"{name} {figures[name]:{form}}" for name, form in forms.items())
    if not phase.steps:
        return f"Stage {phase.stage}, the head fitted{' again' if phase.stage else ''}.  {shown}".strip()
    left = duration(seconds * (phase.epochs - epoch - 1))
    return f"Stage {phase.stage}, epoch {epoch + 1}/{phase.epochs}:  {shown}  ({left} left in this stage)"
