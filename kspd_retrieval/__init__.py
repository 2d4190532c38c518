"""Fine-grained image recognition and search with kernel matrix (KSPD) pooling.

Importing the package registers its models with timm, and needs torch and timm alone. Training, evaluation
and search load their libraries when they are first used.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from ._errors import KSPDError
from ._linalg import matrix_log, matrix_power
from ._matching import emd, match_kernel, match_keypoints, mmd
from ._models import load_model, save_model, swap_pool
from ._pooling import KSPDPool, Pool, create_pool, list_pools, register_pool

if TYPE_CHECKING:
    from ._data import Data
    from ._index import Candidate, Index, Match, Result, Sighting
    from ._training import register_loss
    from ._workflows.evaluate import evaluate
    from ._workflows.fit_head import fit_head
    from ._workflows.train import train

__version__ = "0.3.0"
__all__ = [
    "Candidate",
    "Data",
    "Index",
    "KSPDError",
    "KSPDPool",
    "Match",
    "Pool",
    "Result",
    "Sighting",
    "create_pool",
    "emd",
    "evaluate",
    "fit_head",
    "list_pools",
    "load_model",
    "match_kernel",
    "match_keypoints",
    "matrix_log",
    "matrix_power",
    "mmd",
    "register_loss",
    "register_pool",
    "save_model",
    "swap_pool",
    "train",
]

_LAZY = {
    "Candidate": "._index",
    "Sighting": "._index",
    "Data": "._data",
    "Index": "._index",
    "Match": "._index",
    "Result": "._index",
    "evaluate": "._workflows.evaluate",
    "fit_head": "._workflows.fit_head",
    "register_loss": "._training",
    "train": "._workflows.train",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
