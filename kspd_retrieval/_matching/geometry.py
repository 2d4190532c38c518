"""Finds a stored object in a query under one homography, and measures how much of it looks the same there.

The number of matches would be a poor score: look-alikes share their logo, and so most of their keypoints. The matches
only align the two pictures. What counts is the share of the object that then agrees, and whether the object is what the
photograph is of.
"""

from typing import NamedTuple

import numpy as np
import torch

from .keypoints import Keypoints

_RATIO, _RATIO_ONCE_ALIGNED = 0.81, 0.95  # Lowe's test, on squared distances.
_MOST_TENTATIVE = 200
_TOLERANCE = 5  # Pixels of the query's working size.
_BY_CHANCE, _SURE = 4, 12  # Numbers of matches. Any four fit a homography.
_MOST_DEPTH = 3  # The farthest corner may be this many times as far as the nearest.
_LEAST_AREA, _FULL_AREA = 0.01, 0.06  # Of the query.
_OFF_CENTRE = 0.08  # An object that ends this far from the centre, as a share of the sides, counts half.
_NOISE = 0.002  # The variance of log intensity under which a region is flat.
_UNIT_SQUARE = np.array([0, 1, 1 + 1j, 1j])


class Alignment(NamedTuple):
    """Where a stored object is in a query. Positions are (x, y), in the units of each one's `Keypoints.box`.

    Attributes:
        support: From 0 to 1. It is about 0.5 for a good photograph of the object.
        outline: The object's four corners in the query, (4, 2). They may lie outside it.
        box: The part of the query that they span, as left, top, right and bottom.
        points, stored_points: The matches that agree, (n, 2) each.
    """

    support: float
    outline: np.ndarray
    box: tuple[int, int, int, int]
    points: np.ndarray
    stored_points: np.ndarray


def _xy(points: np.ndarray) -> np.ndarray:
    return np.stack([points.real, points.imag], -1).astype(np.float32)


def _nearest(query: Keypoints, stored: Keypoints) -> tuple[np.ndarray, np.ndarray]:
    """Return each query point's nearest stored one, and Lowe's ratio. This way round, a row of copies matches."""
    # NumPy's threads would spin on after the product, and slow both OpenCV and the next query's backbone.
    cosines = (torch.from_numpy(query.descriptors) @ torch.from_numpy(stored.descriptors).T).numpy()
    rows, nearest = np.arange(len(cosines)), cosines.argmax(1)
    best = cosines[rows, nearest]
    cosines[rows, nearest] = 0
    return nearest, (1 - best) / (1 - cosines.max(1) + 1e-6)


def _one_instance(points: np.ndarray, stored: np.ndarray, motions: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Mark the matches that roughly agree with one of them, preferring a large and central object.

    A match's two frames give a rotation and a scale, which is the complex factor `motions`.
    """
    apart = points - points[:, None]
    errors = abs(apart - motions[:, None] * (stored - stored[:, None]))
    agrees = (errors < 0.45 * abs(apart) + _TOLERANCE) & (abs(motions - motions[:, None]) < 0.6 * abs(motions[:, None]))
    centrality = np.exp(-4 * np.square(_xy(points) / size - 0.5).sum(1))
    return agrees[(agrees @ centrality * abs(motions) ** 0.5).argmax()]


def _outline(homography: np.ndarray | None, query: Keypoints, stored: Keypoints) -> np.ndarray | None:
    """Return the object's corners in the query, or None if no camera could see it so."""
    import cv2

    if homography is None:
        return None
    corners = np.c_[_xy(_UNIT_SQUARE) * stored.size, np.ones(4)] @ homography.T
    depths = corners[:, 2] * np.sign(corners[0, 2])
    if not 0 < depths.max() < _MOST_DEPTH * depths.min():
        return None
    outline = (corners[:, :2] / corners[:, 2:] / query.size).astype(np.float32)
    return outline if cv2.contourArea(outline, oriented=True) > _LEAST_AREA else None  # A mirror image is negative.


def _sameness(query: Keypoints, stored: Keypoints, homography: np.ndarray) -> float:
    """Return the share of the object in which the aligned query has the same local contrasts, colour by colour."""
    import cv2

    height, width = stored.pixels.shape[:2]
    across, down = np.divide(stored.size, (width, height))
    to_query = homography @ [[across, 0, across / 2], [0, down, down / 2], [0, 0, 1]]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    seen = cv2.warpPerspective(query.pixels, to_query, (width, height), flags=flags)
    is_seen = cv2.warpPerspective(np.ones(query.pixels.shape[:2], np.uint8), to_query, (width, height), flags=flags)
    of_object = cv2.erode((stored.pixels[..., 3] > 250).astype(np.uint8), np.ones((3, 3), np.uint8))
    mask = (of_object * cv2.erode(is_seen, np.ones((3, 3), np.uint8))).astype(np.float32)[..., None]

    def smooth(values: np.ndarray, deviation: float) -> np.ndarray:
        blurred, weights = (cv2.GaussianBlur(x, (0, 0), deviation) for x in (values * mask, mask))
        return blurred.reshape(values.shape) / (weights.reshape(mask.shape) + 1e-4)

    # In logarithms, the light and its colour are an offset, which the local mean removes.
    logarithms = [np.log(smooth(pixels, 0.7) + 20) for pixels in (seen, stored.pixels[..., :3])]
    ours, theirs = (each - smooth(each, 3) for each in logarithms)
    products = np.stack([(ours * theirs).sum(2), (ours * ours).sum(2), (theirs * theirs).sum(2)], 2)
    both, first, second = np.moveaxis(smooth(products, 3) + _NOISE, 2, 0)
    correlations = (both / np.sqrt(first * second)).clip(0, 1)

    # A box's edges are its other faces, and a photograph's are its background. And a thing that differs just at the
    # query's centre is probably behind the object.
    rows, columns = (np.exp(-k * np.square((np.arange(n) + 0.5) / n - 0.5)) for k, n in ((5.5, height), (8, width)))
    cells = _xy(np.arange(width) + 1j * np.arange(height)[:, None])
    in_query = cv2.perspectiveTransform(cells, to_query) / query.size
    weights = np.outer(rows, columns) * np.exp(-8 * np.square(in_query - 0.5).sum(2).clip(0, 0.25))
    # What lies outside the query counts half: a close-up is not wrong, but a logo at the edge proves little.
    whole = (weights * (mask[..., 0] + of_object)).sum() / 2
    return float((weights * mask[..., 0] * correlations**3).sum() / max(whole, 1e-6))


def _prominence(outline: np.ndarray) -> float:
    """Return 1 for an object that covers the query's centre, and little for its neighbour on the shelf."""
    import cv2

    distance = max(0, -cv2.pointPolygonTest(outline, (0.5, 0.5), measureDist=True))
    return min(1, cv2.contourArea(outline) / _FULL_AREA) / (1 + (distance / _OFF_CENTRE) ** 2)


def align(query: Keypoints, stored: Keypoints) -> Alignment | None:
    """Find the stored object in the query. Return None if no more matches agree than chance would give."""
    import cv2

    if min(len(query.points), len(stored.points)) <= _BY_CHANCE:
        return None
    nearest, ratios = _nearest(query, stored)
    theirs = stored.points[nearest]
    kept = np.argsort(ratios, kind="stable")[: min(_MOST_TENTATIVE, (ratios < _RATIO).sum())]
    if len(kept) > _BY_CHANCE:
        motions = query.frames[kept] / stored.frames[nearest[kept]]
        kept = kept[_one_instance(query.points[kept], theirs[kept], motions, query.size)]
    if len(kept) <= _BY_CHANCE:
        return None

    pairs = _xy(theirs[kept]), _xy(query.points[kept])
    homography, _ = cv2.findHomography(*pairs, cv2.USAC_MAGSAC, _TOLERANCE, maxIters=300, confidence=0.99)
    if (outline := _outline(homography, query, stored)) is None:  # Matches that lie close together fix no perspective.
        affine, _ = cv2.estimateAffine2D(*pairs, ransacReprojThreshold=_TOLERANCE, maxIters=200)
        if affine is None or (outline := _outline(homography := np.r_[affine, [[0, 0, 1]]], query, stored)) is None:
            return None

    errors = np.linalg.norm(cv2.perspectiveTransform(_xy(theirs)[None], homography)[0] - _xy(query.points), axis=1)
    agreeing = np.flatnonzero((errors < _TOLERANCE) & (ratios < _RATIO_ONCE_ALIGNED))
    for points in (query.points, theirs):  # SIFT gives one corner several orientations.
        agreeing = agreeing[np.unique(np.rint(points[agreeing] / 2), return_index=True)[1]]
    if len(agreeing) <= _BY_CHANCE:
        return None
    certainty = min(1, (len(agreeing) - _BY_CHANCE) / (_SURE - _BY_CHANCE))
    support = certainty * _prominence(outline) * _sameness(query, stored, homography)
    spanned = query.in_picture(np.clip([outline.min(0), outline.max(0)], 0, 1))
    left, top, right, bottom = spanned.round().astype(int).ravel().tolist()
    points = query.in_picture(_xy(query.points[agreeing]) / query.size)
    stored_points = stored.in_picture(_xy(theirs[agreeing]) / stored.size)
    return Alignment(support, query.in_picture(outline), (left, top, right, bottom), points, stored_points)
