"""Self-contained HTML pages, from plain results.

Matplotlib is imported only for a page with plots, since it needs a folder to write in, which a service may not have.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .._data import ImageSource
from .._search import Explanation
from . import pictures
from .tables import PoolRow, comparison_table, figure

_PAGES = Environment(
    loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_PAGES.filters.update(thumbnail=pictures.thumbnail_uri, why=pictures.why_uri, figure=figure)


@dataclass(frozen=True)
class Card:
    image: ImageSource
    title: str
    lines: Sequence[str] = ()
    is_query: bool = False
    why: Explanation | None = None


@dataclass(frozen=True)
class Row:
    heading: str
    cards: Sequence[Card]
    note: str = ""


@dataclass(frozen=True)
class Section:
    """A part of a page. `plots` has each plot's data URI by its title, and the first row of `table` is its header."""

    heading: str
    note: str = ""
    rows: Sequence[Row] = ()
    plots: Mapping[str, str] = field(default_factory=dict)
    table: Sequence[Sequence[str]] = ()


@dataclass(frozen=True)
class RunReport:
    """`points` has, for each plot's title, the points (n, d) and their positions in `plotted_classes`."""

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
    return _PAGES.get_template("sections.html").render(title=title, note=note, sections=sections)


def run_page(title: str, run: RunReport) -> str:
    from . import plots

    names = list(dict.fromkeys(name for row in run.history for name in row))
    validation = [name for name in names if name.startswith("val ") and name != "val score"]
    others = {"stage", "epoch", "seconds", "theta", "alpha", "val score", *validation}
    groups = {
        "Loss": [name for name in names if name not in others],
        "Validation: " + ", ".join(name.removeprefix("val ") for name in validation): validation,
        "θ, the kernel's sharpness": [name for name in names if name == "theta"],
        "α, the matrix power": [name for name in names if name == "alpha"],
    }
    return _PAGES.get_template("run.html").render(
        title=title,
        run=run,
        curves={name: plots.curves(name, run.history, group, run.phases) for name, group in groups.items() if group},
        scatters={name: plots.scatter(name, *points) for name, points in run.points.items()},
        key=zip(run.plotted_classes, plots.COLOURS, strict=False),
    )


def comparison_page(title: str, note: str, rows: Sequence[PoolRow]) -> str:
    from . import plots

    pools = [row.pool for row in rows]
    shown = {
        name: plots.means(name, pools, [row.means[name] for row in rows], [row.spreads[name] for row in rows])
        for name in ("top1", "recall@1", "map@r")
        if name in rows[0].means
    }
    page = _PAGES.get_template("compare.html")
    return page.render(title=title, note=note, rows=rows, table=comparison_table(rows), plots=shown)
