"""Pools: a feature map (B, C, H, W) in, one descriptor (B, out_features) out."""

from .base import Pool
from .horde import HORDEPool
from .kspd import KSPDPool
from .registry import BASELINES, create_pool, list_pools, package_of_pool, pool_options, register_pool, require_options
from .vectors import random_signs, signed_sqrt, unit

__all__ = [
    "BASELINES",
    "HORDEPool",
    "KSPDPool",
    "Pool",
    "create_pool",
    "list_pools",
    "package_of_pool",
    "pool_options",
    "random_signs",
    "register_pool",
    "require_options",
    "signed_sqrt",
    "unit",
]
