"""Images to vectors, on one process or many, and fitting a compression."""

from .cache import Cache, CachedFeed, cache_descriptors
from .compression import by_classes, principal_directions, ridge, ridge_within
from .feed import Feed, View, collect
from .fitting import MAX_FITTED, describe_windows, fit_neck, fit_to_collection, initialize_pools, some_of
from .samples import embed_samples, unreadable
from .vectors import Chunk, VectorFile, unit_vectors, write_vectors

__all__ = [
    "MAX_FITTED",
    "Cache",
    "CachedFeed",
    "Chunk",
    "Feed",
    "VectorFile",
    "View",
    "by_classes",
    "cache_descriptors",
    "collect",
    "describe_windows",
    "embed_samples",
    "fit_neck",
    "fit_to_collection",
    "initialize_pools",
    "principal_directions",
    "ridge",
    "ridge_within",
    "some_of",
    "unit_vectors",
    "unreadable",
    "write_vectors",
]
