"""The stored index: its catalogue in SQLite, its FAISS snapshot, and the queries that it answers."""

from .index import Index
from .querying import Box, cropped
from .results import Match, Result

__all__ = ["Box", "Index", "Match", "Result", "cropped"]
