"""Figures as text, for the terminal and the pages alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .._index import Result

LEAD_NOTE = (
    "A lead is the pool's score minus that of the best baseline pool, in percentage points. "
    "The brackets give its 95% confidence interval, from a paired bootstrap. "
    "If the interval includes 0, the lead may be due to chance."
)
SHOWN_METRICS = ("top1", "recall@1", "recall@8", "map@r")


@dataclass(frozen=True)
class Lead:
    """How far a pool is ahead of the baseline `over` in one metric, with the 95% interval of that difference."""

    over: str
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{100 * self.mean:+.1f} [{100 * self.low:+.1f}, {100 * self.high:+.1f}] vs {self.over}"


@dataclass(frozen=True)
class PoolRow:
    """One pool's results over the seeds. `means` and `spreads` have the metrics, and `seconds`."""

    pool: str
    dim: int
    descriptor_dim: int
    means: Mapping[str, float]
    spreads: Mapping[str, float]
    settings: Mapping[str, object]
    leads: Mapping[str, Lead] = field(default_factory=dict)


def figure(value: float) -> str:
    """A count, or a fraction as a percentage."""
    return f"{value:,}" if isinstance(value, int) else f"{value:.1%}"


def _chance(probability: float) -> str:
    """Never 100%, which no answer deserves."""
    return f"{min(probability, 0.99):.0%}"


def verdict(result: Result) -> str:
    """A query's answer in plain words, or nothing for an index without labels."""
    if result.label is None:
        return ""
    if result.known:
        return f"{result.label}, with a probability of {_chance(result.probability)}"
    return f"unknown; the best guess is {result.label}, with a probability of {_chance(result.probability)}"


def also_possible(result: Result) -> str:
    others = [other for other in result.candidates[1:] if other.probability >= 0.01]
    return "Also possible: " + ", ".join(f"{o.label} {_chance(o.probability)}" for o in others) if others else ""


def _with_spread(row: PoolRow, name: str, scale: int, digits: int) -> str:
    """One seed has no spread, which is not the same as a spread of 0."""
    mean = f"{scale * row.means[name]:.{digits}f}"
    return f"{mean} ± {scale * row.spreads[name]:.{digits}f}" if any(row.spreads.values()) else mean


def comparison_table(rows: Sequence[PoolRow]) -> list[list[str]]:
    """A line for each pool, and under it a line for its lead over the best baseline."""
    names = [name for name in SHOWN_METRICS if name in rows[0].means]
    table = [["pool", *(f"{name} (%)" for name in names), "embedding size", "descriptor size", "seconds"]]
    for row in rows:
        figures = [_with_spread(row, name, 100, 1) for name in names]
        table.append(
            [row.pool, *figures, f"{row.dim:,}", f"{row.descriptor_dim:,}", _with_spread(row, "seconds", 1, 0)]
        )
        if row.leads:
            table.append(["  lead", *(str(row.leads.get(name, "")) for name in names), "", "", ""])
    return table


def aligned(table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
