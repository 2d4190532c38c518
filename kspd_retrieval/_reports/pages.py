"""Rendering results as HTML pages. Each page is one file, with its pictures embedded.

Matplotlib is imported only for a page with plots, because it needs a writable folder, which a
server may not have.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .._data import ImageSource
from .._search import Explanation
from . import pictures
from .tables import SHOWN_METRICS, PoolRow, comparison_table, figure

_PAGES = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)
_PAGES.filters.update(thumbnail=pictures.thumbnail_uri, why=pictures.why_uri, figure=figure)


@dataclass(frozen=True)
class Card:
    """One picture with its caption.

    Attributes:
        title: The caption's first line, in bold.
        lines: The caption's other lines.
        is_query: Whether the picture gets a blue frame.
        why: For a match, the regions that make it similar to the query. They are drawn under it.
    """

    image: ImageSource
    title: str
    lines: Sequence[str] = ()
    is_query: bool = False
    why: Explanation | None = None


@dataclass(frozen=True)
class Row:
    """Several cards under one heading."""

    heading: str
    cards: Sequence[Card]
    note: str = ""


@dataclass(frozen=True)
class Section:
    """A part of a page, under its own heading.

    Attributes:
        plots: Maps each plot's title to its data URI.
        table: The rows of a table, of which the first is the header.
    """

    heading: str
    note: str = ""
    rows: Sequence[Row] = ()
    plots: Mapping[str, str] = field(default_factory=dict)
    table: Sequence[Sequence[str]] = ()


@dataclass(frozen=True)
class RunReport:
    """The content of a run's `report.html`.

    Attributes:
        recipe: The recipe as TOML.
        history: One row of figures for each epoch.
        phases: The name of the phase of each row of `history`.
        confused: The pairs of classes that the model confuses most often.
        worst: The queries that it gets most badly wrong.
        points: Maps each scatter plot's title to its points, of shape (n, d), and their classes as
            positions in `plotted_classes`, of shape (n,).
    """

    summary: str
    recipe: str
    history: Sequence[Mapping[str, float]]
    phases: Sequence[str]
    metrics: Mapping[str, float] = field(default_factory=dict)
    confused: Sequence[Row] = ()
    worst: Sequence[Row] = ()
    plotted_classes: Sequence[str] = ()
    points: Mapping[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)


def gallery_page(title: str, note: str, rows: Sequence[Row]) -> str:
    return _PAGES.get_template("gallery.html").render(title=title, note=note, rows=rows)


def sections_page(title: str, note: str, sections: Sequence[Section]) -> str:
    page = _PAGES.get_template("sections.html")
    return page.render(title=title, note=note, sections=sections)


def _curve_groups(history: Sequence[Mapping[str, float]]) -> dict[str, list[str]]:
    """Maps the title of each training plot to the names of the history's figures that it shows."""
    names = list(dict.fromkeys(name for row in history for name in row))
    validation = [name for name in names if name.startswith("val ") and name != "val score"]
    not_losses = {"stage", "epoch", "seconds", "theta", "alpha", "val score", *validation}
    changed = [name for name in names if len({row[name] for row in history if name in row}) > 1]
    groups = {
        "Loss": [name for name in names if name not in not_losses],
        "Validation: " + ", ".join(name.removeprefix("val ") for name in validation): validation,
        "θ, the kernel's sharpness": [name for name in changed if name == "theta"],
        "α, the matrix power": [name for name in changed if name == "alpha"],
    }
    return {title: group for title, group in groups.items() if group}


def run_page(title: str, run: RunReport) -> str:
    from . import plots

    curves = {
        heading: plots.curves(heading, run.history, names, run.phases)
        for heading, names in _curve_groups(run.history).items()
    }
    return _PAGES.get_template("run.html").render(
        title=title,
        run=run,
        curves=curves,
        scatters={name: plots.scatter(name, *points) for name, points in run.points.items()},
        key=zip(run.plotted_classes, plots.COLOURS, strict=False),
    )


def comparison_page(title: str, note: str, rows: Sequence[PoolRow]) -> str:
    from . import plots

    pools = [row.pool for row in rows]
    shown = {}
    for name in SHOWN_METRICS:
        if name in rows[0].means:
            means = [row.means[name] for row in rows]
            spreads = [row.spreads[name] for row in rows]
            shown[name] = plots.means(name, pools, means, spreads)
    page = _PAGES.get_template("compare.html")
    return page.render(title=title, note=note, rows=rows, table=comparison_table(rows), plots=shown)
