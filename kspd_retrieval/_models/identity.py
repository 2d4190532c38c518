"""A model's fingerprint, by which an index or a file of embeddings knows the model that made its vectors.

Users have stored these, so a model's fingerprint must never change. A setting that is added later must therefore
have a default that gives the released behaviour, and counts only where it differs from that default.
"""

import hashlib
import json
from typing import Any

import torch
from timm.data import resolve_model_data_config

from .._pooling import pool_options
from .head import Head, later_settings
from .model import PooledNet

# The options that version 1 hashes whatever their values. Never add to these.
_ALWAYS_HASHED = {
    "bilinear": "reduce_to improved",
    "bow": "reduce_to codewords gamma hard",
    "compact_bilinear": "reduce_to dim",
    "cov": "reduce_to softness function alpha eps",
    "fisher": "reduce_to codewords",
    "gem": "p",
    "horde": "reduce_to order dim projections",
    "jcf": "reduce_to dim codewords shared gamma",
    "kspd": "reduce_to softness kernel theta degree function alpha eps",
    "lowrank_bilinear": "reduce_to dim",
    "maclaurin": "reduce_to order dim",
    "sta": "reduce_to codewords radius gamma hard",
    "taylor": "reduce_to order dim gamma",
    "vlat": "reduce_to codewords gamma hard",
}


def _hashed_options(head: Head) -> dict[str, Any]:
    always, defaults = _ALWAYS_HASHED.get(head.pool, "").split(), pool_options(head.pool)
    options = {name: value for name, value in head.pool_options.items() if name in always or value != defaults[name]}
    options.pop("solver", None)  # Every solver computes the same function.
    return options


def fingerprint(model: PooledNet) -> str:
    """Equal for two models that give the same embeddings: a hash of the weights, the head and the input."""
    head, config = model.head, resolve_model_data_config(model)
    inputs = [config[key] for key in ("input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")]
    settings = [head.pool, _hashed_options(head), head.focus, head.norm, model.embedding_size, inputs]
    if later := later_settings(head):
        settings.append(later)
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for key, value in sorted(model.state_dict().items()):
        if not key.startswith("classifier."):
            digest.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
