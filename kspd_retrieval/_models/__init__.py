"""Defines the model, registers it with timm, and saves, loads and exports it."""

from .backbone import Backbone
from .classifier import Classifier
from .cut import cut_before
from .encoder import Encoder
from .export import export_onnx
from .factory import WHOLE_PICTURE, ImageSize, new_model, sides_of, swap_pool
from .focus import LearnedFocus, cues_of, on_grid_of, saliency, strength, weights_from
from .head import DEFAULT_HEAD, resolve_head
from .identity import OWN, fingerprint
from .model import PooledNet
from .names import Name, Origin, Tensors
from .neck import Neck, shares_of
from .own import OwnModel
from .recomputing import is_batch_norm
from .sources import usual_input
from .stages import front_layers, trained_weights
from .storage import (
    CATALOGUE,
    DEFAULT_BACKBONE,
    HELD_OUT,
    NO_MODEL,
    ModelSource,
    classes_in,
    load_model,
    model_of_embeddings,
    names_backbone,
    save_model,
)
from .substitution import substituted
from .token import is_transformer

__all__ = [
    "CATALOGUE",
    "DEFAULT_BACKBONE",
    "DEFAULT_HEAD",
    "HELD_OUT",
    "NO_MODEL",
    "OWN",
    "WHOLE_PICTURE",
    "Backbone",
    "Classifier",
    "Encoder",
    "ImageSize",
    "LearnedFocus",
    "ModelSource",
    "Name",
    "Neck",
    "Origin",
    "OwnModel",
    "PooledNet",
    "Tensors",
    "classes_in",
    "cues_of",
    "cut_before",
    "export_onnx",
    "fingerprint",
    "front_layers",
    "is_batch_norm",
    "is_transformer",
    "load_model",
    "model_of_embeddings",
    "names_backbone",
    "new_model",
    "on_grid_of",
    "resolve_head",
    "saliency",
    "save_model",
    "shares_of",
    "sides_of",
    "strength",
    "substituted",
    "swap_pool",
    "trained_weights",
    "usual_input",
    "weights_from",
]
