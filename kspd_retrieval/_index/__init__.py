"""The index: the stores that keep it, and the queries that it answers."""

from .answering import Answering, Request
from .assessment import Assessment, assess, reliability
from .catalogue import Catalogue, Item
from .copies import Copy
from .describing import describe
from .filters import Filter, parse_where
from .folder import FolderStore, stored_images
from .index import Index
from .items import Listing
from .queries import Box, crops, parse_box
from .results import Candidate, Match, Result
from .store import Store
from .stores import open_store

__all__ = [
    "Answering",
    "Assessment",
    "Box",
    "Candidate",
    "Catalogue",
    "Copy",
    "Filter",
    "FolderStore",
    "Index",
    "Item",
    "Listing",
    "Match",
    "Request",
    "Result",
    "Store",
    "assess",
    "crops",
    "describe",
    "open_store",
    "parse_box",
    "parse_where",
    "reliability",
    "stored_images",
]
