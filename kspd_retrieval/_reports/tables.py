"""Formatting numbers, answers and tables as text, for both the terminal and the pages."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .._index import Result
from .._search import Estimate

LEAD_NOTE = (
    'A "lead" row belongs to the pool just above it. '
    'It is that pool\'s score, minus the score of the pool named after "vs". '
    "The brackets give its 95% confidence interval. "
    "If the interval includes 0, the lead may be due to chance."
)
SHOWN_METRICS = ("top1", "recall@1", "recall@8", "map@r")


@dataclass(frozen=True)
class Lead(Estimate):
    """A pool's lead in one metric over the baseline `over`."""

    over: str

    def __str__(self) -> str:
        interval = f"[{100 * self.low:+.1f}, {100 * self.high:+.1f}]"
        return f"{100 * self.mean:+.1f} {interval} vs {self.over}"


@dataclass(frozen=True)
class PoolRow:
    """One pool's results in a comparison.

    Attributes:
        dim: The size of the embedding.
        descriptor_dim: The size of the descriptor, before the neck.
        means: The mean over the seeds of each metric, and of "seconds".
        spreads: Their standard deviations.
        settings: The overrides that the search chose.
        leads: For each metric, the lead over the best baseline. A baseline has none.
        intervals: Each metric's 95% interval.
    """

    pool: str
    dim: int
    descriptor_dim: int
    means: Mapping[str, float]
    spreads: Mapping[str, float]
    settings: Mapping[str, object]
    leads: Mapping[str, Lead] = field(default_factory=dict)
    intervals: Mapping[str, Estimate] = field(default_factory=dict)


def figure(value: float) -> str:
    """Format an integer as a count, and a float as a percentage."""
    return f"{value:,}" if isinstance(value, int) else f"{value:.1%}"


def isolated(name: str) -> str:
    """Keep a name that is written from right to left from drawing the numbers beside it into itself."""
    is_reversed = any(unicodedata.bidirectional(character) in ("R", "AL", "RLO", "RLE") for character in name)
    return f"\u2068{name}\u2069" if is_reversed else name


def image_count(count: int) -> str:
    return "1 image" if count == 1 else f"{count:,} images"


def _chance(probability: float) -> str:
    """Format a probability. It is capped at 99%, because no answer is certain."""
    return f"{min(probability, 0.99):.0%}"


def verdict(result: Result) -> str:
    """A query's answer in plain words, or an empty string if the index has no labels."""
    if result.label is None:
        return ""
    guess = f"{isolated(result.label)}, with a probability of {_chance(result.probability)}"
    if result.known:
        return guess
    return f"unknown; the best guess is {guess}"


def where_found(result: Result) -> str:
    """A line on what keypoints found, or an empty string."""
    if not (result.sighting and result.box):
        return ""
    return f"{len(result.sighting.points)} keypoints match, at {','.join(map(str, result.box))}."


def also_possible(result: Result) -> str:
    """A line with the other classes that have a probability of 1% or more, or an empty string."""
    others = [other for other in result.candidates[1:] if other.probability >= 0.01]
    if not others:
        return ""
    listed = ", ".join(f"{isolated(other.label)} {_chance(other.probability)}" for other in others)
    return f"Also possible: {listed}"


def _with_spread(row: PoolRow, name: str, scale: int, digits: int) -> str:
    """Format "mean ± spread". With a single seed every spread is 0, and only the mean is shown."""
    mean = f"{scale * row.means[name]:.{digits}f}"
    if not any(row.spreads.values()):
        return mean
    return f"{mean} ± {scale * row.spreads[name]:.{digits}f}"


def comparison_table(rows: Sequence[PoolRow]) -> list[list[str]]:
    """A header, a row for each pool, and under a pool's row its lead over the best baseline."""
    names = [name for name in SHOWN_METRICS if name in rows[0].means]
    metric_headings = [f"{name} (%)" for name in names]
    table = [["pool", *metric_headings, "embedding size", "descriptor size", "seconds"]]
    for row in rows:
        metrics = [_with_spread(row, name, scale=100, digits=1) for name in names]
        seconds = _with_spread(row, "seconds", scale=1, digits=0)
        table.append([row.pool, *metrics, f"{row.dim:,}", f"{row.descriptor_dim:,}", seconds])
        if row.leads:
            leads = [str(row.leads.get(name, "")) for name in names]
            table.append(["  lead", *leads, "", "", ""])
    return table


def aligned(table: Sequence[Sequence[str]]) -> str:
    """Format rows of cells as lines of text, with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
