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


def _pixels(path: Path) -> np.ndarray:
    """A tiny picture, scaled so that the product of two is their correlation."""
    try:
        pixels = np.asarray(read_image(path, min_side=4 * _SIDE).resize((_SIDE, _SIDE)), np.float32)
    except KSPDError:  # It has gone since it was embedded.
        return np.zeros(3 * _SIDE**2, np.float16)
    centred = (pixels - pixels.mean()).ravel()
    return (centred / max(np.linalg.norm(centred), 1e-6)).astype(np.float16)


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
    correlations = np.array([pixels[a].astype(np.float32) @ pixels[b] for a, b in pairs.tolist()])
    alike = np.any([(cosines >= cosine) & (correlations >= correlation) for cosine, correlation in _ALIKE], axis=0)
    identical = np.column_stack([np.arange(len(paths)), first_with_bytes])
    return linked(len(paths), np.concatenate([identical, pairs[alike]]))
