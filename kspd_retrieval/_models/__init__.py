"""Defines the model, registers it with timm, and saves, loads and exports it."""

from .classifier import Classifier
from .cut import cut_before
from .encoder import Encoder
from .export import export_onnx
from .factory import swap_pool
from .focus import on_grid_of, saliency
from .head import resolve_head
from .identity import fingerprint
from .model import PooledNet
from .names import Name, Tensors
from .neck import shares_of
from .recomputing import is_batch_norm
from .stages import front_layers, trained_weights
from .storage import (
    CATALOGUE,
    HELD_OUT,
    ModelSource,
    classes_in,
    load_model,
    model_of_embeddings,
    names_backbone,
    save_model,
)
from .token import is_transformer

__all__ = [
    "CATALOGUE",
    "HELD_OUT",
    "Classifier",
    "Encoder",
    "ModelSource",
    "Name",
    "PooledNet",
    "Tensors",
    "classes_in",
    "cut_before",
    "export_onnx",
    "fingerprint",
    "front_layers",
    "is_batch_norm",
    "is_transformer",
    "load_model",
    "model_of_embeddings",
    "names_backbone",
    "on_grid_of",
    "resolve_head",
    "saliency",
    "save_model",
    "shares_of",
    "swap_pool",
    "trained_weights",
]
