"""HTML pages, plots and tables, from plain results."""

from .pages import Card, Row, RunReport, comparison_page, gallery_page, run_page
from .tables import PoolRow, aligned, comparison_table, figure

__all__ = [
    "Card",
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
