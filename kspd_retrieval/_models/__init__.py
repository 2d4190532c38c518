"""The model, its names in timm, and its stored forms."""

from .export import export_onnx
from .factory import swap_pool
from .head import resolve_head
from .identity import fingerprint
from .model import Classifier, PooledNet
from .stages import Cut
from .storage import CATALOGUE, ModelSource, load_model, names_backbone, own_model, save_model

__all__ = [
    "CATALOGUE",
    "Classifier",
    "Cut",
    "ModelSource",
    "PooledNet",
    "export_onnx",
    "fingerprint",
    "load_model",
    "names_backbone",
    "own_model",
    "resolve_head",
    "save_model",
    "swap_pool",
]
