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


def _with_spread(row: PoolRow, name: str, scale: int, digits: int) -> str:
    """One seed has no spread, which is not the same as a spread of 0."""
    mean = f"{scale * row.means[name]:.{digits}f}"
    return f"{mean} ± {scale * row.spreads[name]:.{digits}f}" if any(row.spreads.values()) else mean


def comparison_table(rows: Sequence[PoolRow]) -> list[list[str]]:
    names = [name for name in ("top1", "recall@1", "recall@8", "map@r") if name in rows[0].means]
    return [["pool", *(f"{name}, %" for name in names), "dim", "descriptor", "seconds"]] + [
        [
            row.pool,
            *(_with_spread(row, name, 100, 1) for name in names),
            f"{row.dim:,}",
            f"{row.descriptor_dim:,}",
            _with_spread(row, "seconds", 1, 0),
        ]
        for row in rows
    ]


def aligned(table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
