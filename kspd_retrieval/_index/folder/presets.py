"""Turns a preset into an empty FAISS index.

A preset is "auto", the name of a TOML file in `indexes/`, or a FAISS factory string.
"""

import functools
import math
import re
import tomllib
from typing import Any

from ..._errors import KSPDError, unknown
from ..._files import shipped
from ..._search.faiss_library import faiss

AUTO = "auto"
POINTS_PER_CENTROID = 39  # FAISS warns if it has fewer training vectors than this for a centroid.
PQ_CENTROIDS = 256  # A product quantiser has this many centroids for each one-byte code.
_MAX_PQ_CODES = 64


@functools.cache
def _presets() -> dict[str, dict[str, Any]]:
    files = shipped("indexes")
    return {name: tomllib.loads(file.read_text(encoding="utf-8")) for name, file in files.items()}


def choose(preset: str, count: int) -> str:
    """Return the preset that "auto" means for `count` images. Any other is returned unchanged."""
    if preset != AUTO:
        return preset
    suitable = []
    for name, definition in _presets().items():
        auto_from = definition.get("auto_from", math.inf)
        if auto_from <= count:
            suitable.append((auto_from, name))
    _, name = max(suitable)
    return name


def _factory_string(preset: str, count: int, dim: int) -> str:
    preset = choose(preset, count)
    if preset not in _presets():
        return preset
    # `lists` is the number of IVF clusters. `codes` is the number of pieces into which a product
    # quantiser splits a vector, so it must divide the vector's size.
    lists = max(1, min(2 * math.isqrt(count), count // POINTS_PER_CENTROID))
    codes = max(number for number in range(1, _MAX_PQ_CODES + 1) if dim % number == 0)
    return _presets()[preset]["factory"].format(lists=lists, codes=codes)


def fewest_images(preset: str, count: int, dim: int) -> int:
    """Return how many vectors FAISS needs to train this preset: one for each centroid."""
    factory = _factory_string(preset, count, dim)
    centroids = [int(number) for number in re.findall(r"IVF(\d+)", factory)]
    if "PQ" in factory:
        centroids.append(PQ_CENTROIDS)
    return max([1, *centroids])


def empty_index(preset: str, count: int, dim: int) -> Any:
    """Return an untrained FAISS index for `count` vectors of `dim` values.

    Raises:
        KSPDError: If the preset is unknown, does not suit `dim`, or needs more images.
    """
    try:
        factory = _factory_string(preset, count, dim)
        index = faiss.index_factory(dim, factory, faiss.METRIC_INNER_PRODUCT)
    except RuntimeError:
        cause = unknown("preset", preset, [AUTO, *_presets()])
        raise KSPDError(f"{cause} Or give a FAISS factory string that suits {dim} values.") from None
    fewest = fewest_images(preset, count, dim)
    if count < fewest:
        raise KSPDError(
            f"The preset {preset} needs {fewest:,} images or more, and there are {count:,}. Use the preset exact."
        )
    if isinstance(index, faiss.IndexIDMap):
        return index
    # The wrapper lets any index use the catalogue's rows as its ids. It returns wrong ids after a
    # removal, but nothing is ever removed from a snapshot.
    return faiss.IndexIDMap(index)
