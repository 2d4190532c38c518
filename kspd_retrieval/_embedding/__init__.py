"""Runs a model over images, in one process or many, and fits its head in closed form."""

from .cache import Cache, cached
from .fitting import (
    MAX_SAMPLE,
    UNFITTED,
    Collection,
    fit_statistics,
    fit_to_collection,
    initialize_pools,
    set_projection,
    sketch_all,
    some_of,
)
from .folds import Fold, LabelledFolds, UnlabelledFolds
from .labelled_fit import fit_to_classes
from .moments import principal_directions
from .runner import Outputs, Runner, join_rows, split_rows
from .samples import embed_samples, unreadable
from .vectors import Chunk, VectorFile, unit_vectors, write_vectors

__all__ = [
    "MAX_SAMPLE",
    "UNFITTED",
    "Cache",
    "Chunk",
    "Collection",
    "Fold",
    "LabelledFolds",
    "Outputs",
    "Runner",
    "UnlabelledFolds",
    "VectorFile",
    "cached",
    "embed_samples",
    "fit_statistics",
    "fit_to_classes",
    "fit_to_collection",
    "initialize_pools",
    "join_rows",
    "principal_directions",
    "set_projection",
    "sketch_all",
    "some_of",
    "split_rows",
    "unit_vectors",
    "unreadable",
    "write_vectors",
]
