"""Serves an index over HTTP, with an API and a search page."""

from .limits import Limits
from .running import serve

__all__ = ["Limits", "serve"]
