"""The model, its names in timm, and its stored forms."""

from .encoder import Encoder, Name, Tensors
from .export import export_onnx
from .factory import swap_pool
from .head import resolve_head
from .identity import fingerprint
from .model import Classifier, PooledNet
from .recomputing import is_batch_norm
from .stages import cut_before, trained_weights
from .storage import CATALOGUE, ModelSource, load_model, names_backbone, own_model, save_model

__all__ = [
    "CATALOGUE",
    "Classifier",
    "Encoder",
    "ModelSource",
    "Name",
    "PooledNet",
    "Tensors",
    "cut_before",
    "export_onnx",
    "fingerprint",
    "is_batch_norm",
    "load_model",
    "names_backbone",
    "own_model",
    "resolve_head",
    "save_model",
    "swap_pool",
    "trained_weights",
]
