"""The HTTP API of an index, and its page."""

from .limits import Limits
from .running import serve

__all__ = ["Limits", "serve"]
