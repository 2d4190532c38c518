"""Pools by name."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from .._errors import KSPDError, require_choice
from .._plugins import Registry
from .base import Pool
from .bilinear import BilinearPool
from .bow import BagOfWordsPool
from .compact_bilinear import CompactBilinearPool
from .cov import CovariancePool
from .first_order import AveragePool, GeMPool, MaxPool, TokenPool
from .fisher import FisherPool
from .horde import HORDEPool
from .jcf import JCFPool
from .kspd import KSPDPool
from .lowrank_bilinear import LowRankBilinearPool
from .maclaurin import MaclaurinPool
from .sta import STAPool
from .taylor import TaylorPool
from .vlat import VLATPool

P = TypeVar("P", bound=Pool)

_BUILT_IN = {
    pool.pool_type: pool
    for pool in (
        AveragePool,
        BagOfWordsPool,
        BilinearPool,
        CompactBilinearPool,
        CovariancePool,
        FisherPool,
        GeMPool,
        HORDEPool,
        JCFPool,
        KSPDPool,
        LowRankBilinearPool,
        MaclaurinPool,
        MaxPool,
        STAPool,
        TaylorPool,
        TokenPool,
        VLATPool,
    )
}
BASELINES = ("avg", "cls", "gem", "max")
"""What people use without this library. Nothing is joined to them, and `compare` measures leads over them."""


def _check_pool(name: str, value: Any) -> None:
    if not (isinstance(value, type) and issubclass(value, Pool)):
        raise KSPDError(f"A pool is a subclass of kr.Pool, and {value!r} is none. Give the class itself.")
    if not name or getattr(value, "pool_type", None) != name:
        raise KSPDError(f"{value.__name__} needs a name. Give it the attribute pool_type = {name or 'my_pool'!r}.")


_POOLS = Registry("pool", "kspd_retrieval.pools", _BUILT_IN, _check_pool)
package_of_pool = _POOLS.package_of


def register_pool(pool: type[P]) -> type[P]:
    """Let recipes, `create_pool` and stored models name a pool of your own, by its `pool_type`. Also a decorator.

    This holds for the running program. For the `kspd` command, a package declares the class as an entry point.

    Raises:
        KSPDError: If it is no `Pool`, has no `pool_type`, or has that of a built-in pool.
    """
    _POOLS.add(getattr(pool, "pool_type", ""), pool)
    return pool


def list_pools() -> list[str]:
    """The names that `create_pool` and a recipe's `model.pool` take."""
    return sorted(_POOLS)


def pool_options(name: str) -> dict[str, Any]:
    """A pool's options, with their defaults."""
    parameters = inspect.signature(_POOLS[name]).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def require_options(owner: str, options: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for option, value in options.items():
        require_choice(f"option of {owner}", option, known)
        if isinstance(known[option], bool) and not isinstance(value, bool):
            raise KSPDError(f"{option} must be true or false, not {value!r}.")


def create_pool(name: str, in_channels: int, **options: Any) -> Pool:
    """The pool `name` for maps of `in_channels` channels. Its output has `pool.out_features` values."""
    require_options(f"the {name} pool", options, pool_options(name))
    return _POOLS[name](in_channels, **options)
