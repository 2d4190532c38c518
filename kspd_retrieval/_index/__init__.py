"""The stored index: its catalogue in SQLite, its FAISS snapshot, and the queries that it answers."""

from .assessment import Assessment, assess, reliability
from .index import Index
from .items import Listing
from .labelled import stored_images
from .queries import Box, crops
from .reader import Reader
from .results import Candidate, Match, Result

__all__ = [
    "Assessment",
    "Box",
    "Candidate",
    "Index",
    "Listing",
    "Match",
    "Reader",
    "Result",
    "assess",
    "crops",
    "reliability",
    "stored_images",
]
