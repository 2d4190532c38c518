"""Which kind of FAISS index a PRESET means."""

import functools
import math
import re
import tomllib
from typing import Any

from ..._errors import KSPDError, unknown
from ..._files import shipped
from ..._search.faiss_library import faiss

AUTO = "auto"
POINTS_IN_A_LIST = 39  # What FAISS wants for each centroid that it trains.


@functools.cache
def _presets() -> dict[str, dict[str, Any]]:
    return {name: tomllib.loads(file.read_text(encoding="utf-8")) for name, file in shipped("indexes").items()}


def choose(preset: str, count: int) -> str:
    """`auto` becomes the preset for `count` images; any other stays."""
    if preset != AUTO:
        return preset
    return max((p["auto_from"], name) for name, p in _presets().items() if p.get("auto_from", math.inf) <= count)[1]


def _factory(preset: str, count: int, dim: int) -> str:
    preset = choose(preset, count)
    if preset not in _presets():
        return preset
    lists = max(1, min(2 * math.isqrt(count), count // POINTS_IN_A_LIST))
    codes = max(size for size in range(1, 65) if dim % size == 0)
    return _presets()[preset]["factory"].format(lists=lists, codes=codes)


def fewest_images(preset: str, count: int, dim: int) -> int:
    """Training needs a vector for each list, and for each of a product quantiser's 256 codes."""
    factory = _factory(preset, count, dim)
    lists = [int(number) for number in re.findall(r"IVF(\d+)", factory)]
    return max([1, *lists, 256 if "PQ" in factory else 1])


def empty_index(preset: str, count: int, dim: int) -> Any:
    """An untrained index for `count` vectors, or the reason that there can be none."""
    try:
        index = faiss.index_factory(dim, _factory(preset, count, dim), faiss.METRIC_INNER_PRODUCT)
    except RuntimeError:
        raise KSPDError(
            f"{unknown('preset', preset, [AUTO, *_presets()])} Or give a FAISS factory string that suits {dim} values."
        ) from None
    if count < (fewest := fewest_images(preset, count, dim)):
        raise KSPDError(f"The preset {preset} needs {fewest:,} images or more, and there are {count:,}. Use exact.")
    # The wrapper gives any index our ids. It is wrong after a removal, which a snapshot never has.
    return index if isinstance(index, faiss.IndexIDMap) else faiss.IndexIDMap(index)
