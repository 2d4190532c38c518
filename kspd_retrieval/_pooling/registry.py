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
"""The pools that people use without this library.

The class token is never appended to them, and `compare` measures the other pools against them.
"""


def _check_pool(name: str, value: Any) -> None:
    if not (isinstance(value, type) and issubclass(value, Pool)):
        raise KSPDError(f"A pool is a subclass of kr.Pool, and {value!r} is none. Give the class itself.")
    if not name or getattr(value, "pool_type", None) != name:
        raise KSPDError(f"{value.__name__} needs a name. Give it the attribute pool_type = {name or 'my_pool'!r}.")


_POOLS = Registry("pool", "kspd_retrieval.pools", _BUILT_IN, _check_pool)
package_of_pool = _POOLS.package_of


def register_pool(pool: type[P]) -> type[P]:
    """Register a pool of your own under its `pool_type`. This also works as a decorator.

    Recipes, `create_pool` and saved models can then name the pool, for as long as this program
    runs. To use it with the `kspd` command, declare it as an entry point of your package instead.

    Args:
        pool: A subclass of `Pool`.

    Returns:
        The same class.

    Raises:
        KSPDError: If the class is not a `Pool`, has no `pool_type`, or has a built-in pool's name.

    Example:
        >>> @kr.register_pool
        ... class MyPool(kr.KSPDPool):
        ...     pool_type = "mine"
        >>> type(kr.create_pool("mine", 64)).__name__
        'MyPool'
    """
    _POOLS.add(getattr(pool, "pool_type", ""), pool)
    return pool


def list_pools() -> list[str]:
    """List the pools that `create_pool` and a recipe's `model.pool` accept.

    Returns:
        Their names, sorted.

    Example:
        >>> kr.list_pools()[:3]
        ['avg', 'bilinear', 'bow']
    """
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
    """Create a pool by its name.

    Args:
        name: A name from `list_pools`.
        in_channels: The number of channels in the feature map.
        options: The pool's own options.

    Returns:
        A module from maps (B, in_channels, H, W) to descriptors (B, pool.out_features).

    Raises:
        KSPDError: If the name or an option is unknown, or a value is out of its range.

    Example:
        >>> kr.create_pool("gem", 64, p=4.0)(torch.rand(2, 64, 7, 7)).shape
        torch.Size([2, 64])
    """
    require_options(f"the {name} pool", options, pool_options(name))
    return _POOLS[name](in_channels, **options)
