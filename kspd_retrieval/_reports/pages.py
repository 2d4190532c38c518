"""Rendering results as HTML pages. Each page is one file, with its pictures embedded.

Matplotlib is imported only for a page with plots, because it needs a writable folder, which a
server may not have.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .._console import recorded_warnings
from .._data import ImageSource, Synthetic
from .._errors import KSPDError
from .._search import Explanation
from . import pictures

_PICTURES_VIEWED, _VIEWS_SHOWN, _SIDE_OF_A_VIEW = 4, 5, 256
_PAGES = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)
_PAGES.filters.update(thumbnail=pictures.thumbnail_uri, why=pictures.why_uri, sighted=pictures.sighted_uri)


@dataclass(frozen=True)
class Card:
    """One picture with its caption.

    Attributes:
        title: The caption's first line, in bold.
        lines: The caption's other lines.
        is_query: Whether the picture gets a blue frame.
        why: For a match, the regions that make it similar to the query. They are drawn under it.
        sighted: What keypoints found in a query. It is drawn in place of the plain picture, and is twice as wide.
    """

    image: ImageSource
    title: str
    lines: Sequence[str] = ()
    is_query: bool = False
    why: Explanation | None = None
    sighted: pictures.Sighted | None = None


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
        key: The colour that stands for each name in the plots.
    """

    heading: str
    note: str = ""
    rows: Sequence[Row] = ()
    plots: Mapping[str, str] = field(default_factory=dict)
    table: Sequence[Sequence[str]] = ()
    key: Mapping[str, str] = field(default_factory=dict)


def views_section(views: Sequence[Synthetic], note: str) -> Section:
    """A sheet of a few pictures, each followed by some of its synthetic views."""
    by_picture = defaultdict(list)
    for view in views:
        by_picture[view.picture].append(view)
    rows = []
    for picture, of_one in list(by_picture.items())[:_PICTURES_VIEWED]:
        with suppress(KSPDError):
            drawn = [Card(view.draw(_SIDE_OF_A_VIEW), "") for view in of_one[:_VIEWS_SHOWN]]
            rows.append(Row("", [Card(picture, of_one[0].label or "", is_query=True), *drawn]))
    return Section("Synthetic views", f"{note} Each row has a picture in a blue frame, and some of its views.", rows)


def as_settings(settings: Mapping[str, object]) -> str:
    return "\n".join(f"{name}: {value}" for name, value in settings.items() if value is not None)


def _render(template: str, **content: object) -> str:
    """A page may be sent on alone, so it repeats the command's warnings, and says what made it."""
    made_by = f"Made by kspd {version('kspd-retrieval')} on {date.today()}."
    return _PAGES.get_template(template).render(warnings=recorded_warnings(), made_by=made_by, **content)


def gallery_page(title: str, note: str, rows: Sequence[Row], settings: str = "") -> str:
    return _render("gallery.html", title=title, verdict="", note=note, rows=rows, settings=settings)


def sections_page(title: str, verdict: str, note: str, sections: Sequence[Section], settings: str) -> str:
    return _render("sections.html", title=title, verdict=verdict, note=note, sections=sections, settings=settings)
