"""Finding copies of a photograph: identical files, and resized, recompressed or trimmed ones."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .._console import progress
from .._data import in_background, read_image
from .._errors import KSPDError
from .._files import digest_of
from .._search.grouping import linked, nearest_others

_NEIGHBOURS = 5
_SIDE = 24
# Each pair is a minimum cosine of the embeddings and a minimum correlation of the pixels. Two
# images are copies if they reach both values of either pair. The embeddings alone would join
# lookalike products, and the pixels alone would miss a trimmed copy.
_THRESHOLDS = ((0.5, 0.99), (0.9, 0.8))
# Their colours must also agree to within this many of 255 levels. Otherwise one product in two
# colours would count as copies.
_MAX_COLOUR_DIFFERENCE = 48


def _pixels(path: Path) -> np.ndarray | None:
    """A tiny version of the image, of shape (pixels, 3), or None if it can no longer be read."""
    try:
        image = read_image(path, min_side=4 * _SIDE)
        return np.asarray(image.resize((_SIDE, _SIDE))).reshape(-1, 3)
    except KSPDError:
        return None


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    a = (first - first.mean()).ravel()
    b = (second - second.mean()).ravel()
    return a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-6)


def _colour_levels(pixels: np.ndarray) -> np.ndarray:
    """Each channel's values in sorted order, since trimming an image moves its pixels.

    The few extreme values are dropped, because trimming may have removed them from one copy.
    """
    extremes = _SIDE // 2
    return np.sort(pixels, 0)[extremes:-extremes].astype(int)


def _are_copies(first: np.ndarray | None, second: np.ndarray | None, cosine: float) -> bool:
    if first is None or second is None:
        return False
    correlation = _correlation(first, second)
    for min_cosine, min_correlation in _THRESHOLDS:
        if cosine >= min_cosine and correlation >= min_correlation:
            difference = np.abs(_colour_levels(first) - _colour_levels(second)).max()
            return bool(difference <= _MAX_COLOUR_DIFFERENCE)
    return False


def same_bytes(paths: Sequence[Path]) -> np.ndarray:
    """For each file, the position of the first file with the same bytes, which may be itself."""
    first_with_digest: dict[object, int] = {}
    firsts = []
    digests = progress(in_background(digest_of, paths), "Hashing", len(paths))
    for position, digest in enumerate(digests):
        if digest:
            firsts.append(first_with_digest.setdefault(digest, position))
        else:  # A file that cannot be read equals no other.
            firsts.append(position)
    return np.array(firsts)


def same_picture(
    paths: Sequence[Path],
    vectors: np.ndarray,
    first_with_bytes: np.ndarray,
) -> np.ndarray:
    """Returns an id for each image. Copies of one picture get the same id.

    Args:
        vectors: The images' embeddings, of shape (images, dim).
        first_with_bytes: The result of `same_bytes`.
    """
    # The candidates are pairs of distinct files whose embeddings are near neighbours.
    distinct = np.unique(first_with_bytes)
    cosines, neighbours = nearest_others(vectors[distinct], _NEIGHBOURS)
    rows, ranks = np.nonzero(cosines >= min(cosine for cosine, _ in _THRESHOLDS))
    pairs = np.column_stack([distinct[rows], distinct[neighbours[rows, ranks]]])
    pair_cosines = cosines[rows, ranks]

    # Only the candidates' pixels are read and compared.
    needed = np.unique(pairs).tolist()
    read = progress(in_background(_pixels, [paths[i] for i in needed]), "Comparing", len(needed))
    pixels = dict(zip(needed, read, strict=True))
    candidates = zip(pairs.tolist(), pair_cosines.tolist(), strict=True)
    are_copies = [_are_copies(pixels[a], pixels[b], cosine) for (a, b), cosine in candidates]

    identical_pairs = np.column_stack([np.arange(len(paths)), first_with_bytes])
    copy_pairs = pairs[np.array(are_copies, bool)]
    return linked(len(paths), np.concatenate([identical_pairs, copy_pairs]))
