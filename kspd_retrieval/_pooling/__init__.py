"""Pools: a feature map (B, C, H, W) in, one descriptor (B, out_features) out."""

from .base import Pool
from .horde import HORDEPool
from .kspd import KSPDPool
from .registry import BASELINES, create_pool, list_pools, pool_options, require_options
from .vectors import random_signs, signed_sqrt, unit

__all__ = [
    "BASELINES",
    "HORDEPool",
    "KSPDPool",
    "Pool",
    "create_pool",
    "list_pools",
    "pool_options",
    "random_signs",
    "require_options",
    "signed_sqrt",
    "unit",
]
