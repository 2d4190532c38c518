"""Computes a model's fingerprint, a hash that records which model produced a set of embeddings.

Indexes and files of embeddings store it, so a model's fingerprint must never change. A new setting
must therefore have a default that keeps the released behaviour. The setting is hashed only when
its value differs from that default.
"""

import hashlib
import json
from dataclasses import MISSING, fields
from typing import Any

import torch
from timm.data import resolve_model_data_config

from .._pooling import pool_options
from .head import Head
from .model import PooledNet
from .own import OwnModel

OWN = "own-"  # How the fingerprint of an `OwnModel` begins.

# These options are hashed even at their default values, as in version 1. Never add to them.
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
    always_hashed = _ALWAYS_HASHED.get(head.pool, "").split()
    defaults = pool_options(head.pool)
    options = {}
    for name, value in head.pool_options.items():
        if name in always_hashed or value != defaults[name]:
            options[name] = value
    options.pop("solver", None)  # Every solver computes the same function.
    return options


def _changed_defaults(head: Head) -> dict[str, Any]:
    """Return the fields that have a default in `Head`, and whose value differs from it."""
    settings = {}
    for field in fields(head):
        value = getattr(head, field.name)
        if field.default is not MISSING and value != field.default:
            settings[field.name] = value
    return settings


def fingerprint(model: PooledNet) -> str:
    """Return a hash of the model's weights, its head's settings and its preprocessing.

    Two models with the same fingerprint compute the same embeddings. The classifier is left out,
    because the embeddings do not depend on it.
    """
    head = model.head
    config = resolve_model_data_config(model)
    config["crop_mode"] = model.hashed_crop or config["crop_mode"]
    input_keys = ("input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")
    inputs = [config[key] for key in input_keys]
    settings = [head.pool, _hashed_options(head), head.focus, head.norm, model.embedding_size, inputs]
    if changed := _changed_defaults(head):
        settings.append(changed)
    if isinstance(model, OwnModel):
        settings.append(model.code_digest)
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for key, value in sorted(model.state_dict().items()):
        if not key.startswith("classifier.") and isinstance(value, torch.Tensor):
            flat = value.detach().cpu().contiguous().reshape(-1)
            digest.update(flat.view(torch.uint8).numpy().data)
    return OWN * isinstance(model, OwnModel) + digest.hexdigest()[:32]
