"""Finding copies of one photograph: the same bytes, or the same picture resized, compressed again or trimmed."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .._console import progress
from .._data import in_background, read_image
from .._errors import KSPDError
from .._files import digest_of
from .._search.grouping import linked, nearest_others

_NEIGHBOURS, _SIDE = 5, 24
# Two images are copies if they reach both figures of one pair: their embeddings' cosine, and their pixels' correlation.
# The embeddings alone would join lookalike products, and the pixels alone would miss a trimmed copy.
_ALIKE = ((0.5, 0.99), (0.9, 0.8))
# Their colours must also agree, to within this many of 255 levels, or one product's colours would be copies.
_LEVELS_APART = 48


def _pixels(path: Path) -> np.ndarray | None:
    """A tiny picture, as (pixels, 3)."""
    try:
        return np.asarray(read_image(path, min_side=4 * _SIDE).resize((_SIDE, _SIDE))).reshape(-1, 3)
    except KSPDError:  # It has gone since it was embedded.
        return None


def _are_copies(first: np.ndarray | None, second: np.ndarray | None, cosine: float) -> bool:
    if first is None or second is None:
        return False
    a, b = ((pixels - pixels.mean()).ravel() for pixels in (first, second))
    correlation = a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-6)
    if not any(cosine >= least[0] and correlation >= least[1] for least in _ALIKE):
        return False
    # Sorted, since trimming moves the pixels. Their few extremes may be cut off.
    levels = [np.sort(pixels, 0)[_SIDE // 2 : -_SIDE // 2].astype(int) for pixels in (first, second)]
    return bool(np.abs(levels[0] - levels[1]).max() <= _LEVELS_APART)


def same_bytes(paths: Sequence[Path]) -> np.ndarray:
    """For each file, the position of the first that has its bytes."""
    first: dict[object, int] = {}
    digests = progress(in_background(digest_of, paths), "Hashing", len(paths))
    return np.array([first.setdefault(digest or i, i) for i, digest in enumerate(digests)])


def same_picture(paths: Sequence[Path], vectors: np.ndarray, first_with_bytes: np.ndarray) -> np.ndarray:
    """A number for each image, the same for copies."""
    distinct = np.unique(first_with_bytes)
    cosines, neighbours = nearest_others(vectors[distinct], _NEIGHBOURS)
    asked, ranks = np.nonzero(cosines >= min(cosine for cosine, _ in _ALIKE))
    pairs, cosines = np.column_stack([distinct[asked], distinct[neighbours[asked, ranks]]]), cosines[asked, ranks]
    needed = np.unique(pairs).tolist()
    read = progress(in_background(_pixels, [paths[i] for i in needed]), "Comparing", len(needed))
    pixels = dict(zip(needed, read, strict=True))
    candidates = zip(pairs.tolist(), cosines.tolist(), strict=True)
    alike = np.array([_are_copies(pixels[a], pixels[b], cosine) for (a, b), cosine in candidates], bool)
    identical = np.column_stack([np.arange(len(paths)), first_with_bytes])
    return linked(len(paths), np.concatenate([identical, pairs[alike]]))
