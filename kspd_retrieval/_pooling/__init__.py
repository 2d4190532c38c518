"""Defines the pools. A pool turns feature maps (B, C, H, W) into descriptors (B, out_features)."""

from .base import Pool
from .horde import HORDEPool
from .kspd import KSPDPool
from .registry import (
    BASELINES,
    create_pool,
    list_pools,
    package_of_pool,
    pool_options,
    register_pool,
    require_options,
)
from .vectors import local_descriptors, random_signs, signed_sqrt, unit

__all__ = [
    "BASELINES",
    "HORDEPool",
    "KSPDPool",
    "Pool",
    "create_pool",
    "list_pools",
    "local_descriptors",
    "package_of_pool",
    "pool_options",
    "random_signs",
    "register_pool",
    "require_options",
    "signed_sqrt",
    "unit",
]
