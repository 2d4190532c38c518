"""Compares pictures by their keypoints, wherever the pictures come from."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from .._data import ImageSource, cut_out, in_background, read_in_frame
from .._errors import KSPDError
from .._matching import QUERY_SIDES, Keypoints, align, packed_keypoints

WEIGHT_OF_SUPPORT = 1.0  # Beside the cosine, where keypoints re-rank images.
_REMEMBERED = 4096
_STORED_SIDE = 1024  # An object may take up only a part of its picture.


def keypoints_of_query(source: ImageSource) -> Keypoints:
    return Keypoints.of_query(*read_in_frame(source, QUERY_SIDES[1]))


def keypoints_to_store(source: ImageSource) -> bytes | None:
    """Return the packed keypoints of a picture's object, or None if it cannot be read."""
    try:
        cutout = cut_out(source, _STORED_SIDE)
    except KSPDError:
        return None
    return packed_keypoints(cutout.filled, cutout.box)


def support_from_files() -> Callable[[Path, Sequence[Path]], np.ndarray]:
    """Return a function from a query and its candidates to their support. It remembers the candidates' keypoints."""
    packed = functools.lru_cache(_REMEMBERED)(keypoints_to_store)

    def support(source: Path, candidates: Sequence[Path]) -> np.ndarray:
        query = keypoints_of_query(source)

        def of_one(candidate: Path) -> float:
            found = (content := packed(candidate)) and align(query, Keypoints.unpack(content))
            return found.support if found else 0.0

        return np.array(list(in_background(of_one, candidates)))

    return support
