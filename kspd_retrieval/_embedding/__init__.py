"""Runs a model over images, in one process or many, and fits its head in closed form."""

from .cache import Cache, MapCaches, cached
from .choosing import Choice, Freedom, choose
from .compression import WHITENING
from .fitting import (
    MAX_SAMPLE,
    UNFITTED,
    Collection,
    fit_statistics,
    fit_to_collection,
    initialize_pools,
    sample_for_pools,
    set_projection,
    sketch_all,
    some_of,
)
from .folds import Fold, LabelledFolds, UnlabelledFolds
from .labelled_fit import fit_to_classes, sample_of_classes
from .moments import principal_directions
from .own_vectors import OwnVectors
from .runner import Outputs, Runner, join_rows, split_rows
from .samples import embed_samples, unreadable
from .vectors import Chunk, VectorFile, unit_vectors, write_vectors

__all__ = [
    "MAX_SAMPLE",
    "UNFITTED",
    "WHITENING",
    "Cache",
    "Choice",
    "Chunk",
    "Collection",
    "Fold",
    "Freedom",
    "LabelledFolds",
    "MapCaches",
    "Outputs",
    "OwnVectors",
    "Runner",
    "UnlabelledFolds",
    "VectorFile",
    "cached",
    "choose",
    "embed_samples",
    "fit_statistics",
    "fit_to_classes",
    "fit_to_collection",
    "initialize_pools",
    "join_rows",
    "principal_directions",
    "sample_for_pools",
    "sample_of_classes",
    "set_projection",
    "sketch_all",
    "some_of",
    "split_rows",
    "unit_vectors",
    "unreadable",
    "write_vectors",
]
