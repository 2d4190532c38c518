"""HTML pages, plots and tables, from plain results."""

from .pages import Card, Row, RunReport, comparison_page, gallery_page, run_page
from .tables import LEAD_NOTE, SHOWN_METRICS, Lead, PoolRow, aligned, comparison_table, figure

__all__ = [
    "LEAD_NOTE",
    "SHOWN_METRICS",
    "Card",
    "Lead",
    "PoolRow",
    "Row",
    "RunReport",
    "aligned",
    "comparison_page",
    "comparison_table",
    "figure",
    "gallery_page",
    "run_page",
]
