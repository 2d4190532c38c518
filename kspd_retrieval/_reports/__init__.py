"""Turning finished results into HTML pages, plots and text tables. Nothing here runs a model."""

from .pages import (
    Card,
    Row,
    RunReport,
    Section,
    comparison_page,
    gallery_page,
    run_page,
    sections_page,
)
from .pictures import as_jpeg, lit_uri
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
    verdict,
)

__all__ = [
    "LEAD_NOTE",
    "SHOWN_METRICS",
    "Card",
    "Lead",
    "PoolRow",
    "Row",
    "RunReport",
    "Section",
    "aligned",
    "also_possible",
    "as_jpeg",
    "comparison_page",
    "comparison_table",
    "figure",
    "gallery_page",
    "image_count",
    "lit_uri",
    "run_page",
    "sections_page",
    "verdict",
]
