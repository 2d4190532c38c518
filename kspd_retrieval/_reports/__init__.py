"""Turning finished results into HTML pages, plots and text tables. Nothing here runs a model."""

from .figures import Figures, classes_section, counted, interval, meaning_of
from .pages import Card, Row, Section, as_settings, gallery_page, sections_page, views_section
from .pictures import Sighted, as_jpeg, lit_uri
from .tables import (
    LEAD_NOTE,
    SHOWN_METRICS,
    Lead,
    PoolRow,
    aligned,
    also_possible,
    comparison_table,
    figure,
    image_count,
    isolated,
    verdict,
    where_found,
)

__all__ = [
    "LEAD_NOTE",
    "SHOWN_METRICS",
    "Card",
    "Figures",
    "Lead",
    "PoolRow",
    "Row",
    "Section",
    "Sighted",
    "aligned",
    "also_possible",
    "as_jpeg",
    "as_settings",
    "classes_section",
    "comparison_table",
    "counted",
    "figure",
    "gallery_page",
    "image_count",
    "interval",
    "isolated",
    "lit_uri",
    "meaning_of",
    "sections_page",
    "verdict",
    "views_section",
    "where_found",
]
