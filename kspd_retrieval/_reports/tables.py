"""Figures as text, for the terminal and the pages alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class PoolRow:
    """One pool's results over the seeds. `means` and `spreads` have the metrics, and `seconds`."""

    pool: str
    dim: int
    descriptor_dim: int
    means: Mapping[str, float]
    spreads: Mapping[str, float]
    settings: Mapping[str, object]


def figure(value: float) -> str:
    """A count, or a fraction as a percentage."""
    return f"{value:,}" if isinstance(value, int) else f"{value:.1%}"


def comparison_table(rows: Sequence[PoolRow]) -> list[list[str]]:
    names = [name for name in ("top1", "recall@1", "recall@8", "map@r") if name in rows[0].means]
    return [["pool", *(f"{name}, %" for name in names), "dim", "descriptor", "seconds"]] + [
        [
            row.pool,
            *(f"{100 * row.means[name]:.1f} ± {100 * row.spreads[name]:.1f}" for name in names),
            f"{row.dim:,}",
            f"{row.descriptor_dim:,}",
            f"{row.means['seconds']:.0f} ± {row.spreads['seconds']:.0f}",
        ]
        for row in rows
    ]


def aligned(table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
