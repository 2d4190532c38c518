"""An index of whole photographs, asked with close boxes around upright products, and with their whole photographs.

python -m benchmarks.boxes INDEX DATA CATALOGUE

CATALOGUE has one picture of each class, on white. SIFT finds it in each test photograph, and the box is drawn around
its outline there.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

import kspd_retrieval as kr
from benchmarks.measuring import print_table
from benchmarks.runs import percent
from kspd_retrieval._data import read_data, read_image, scenes_of_queries
from kspd_retrieval._search import paired_difference

FEWEST_INLIERS = 12
LEAST_TALLNESS = 1.5  # A box's height, divided by its width.
ENLARGED = 2


def keypoints(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    grey = cv2.resize(np.asarray(read_image(path).convert("L")), None, fx=ENLARGED, fy=ENLARGED)
    points, descriptors = cv2.SIFT_create(2000).detectAndCompute(grey, None)
    return grey, np.array([point.pt for point in points]), descriptors


def box_around(product: tuple[np.ndarray, ...], path: Path) -> tuple[int, ...] | None:
    (picture, points, descriptors), (photograph, found, found_descriptors) = product, keypoints(path)
    pairs = cv2.BFMatcher().knnMatch(descriptors, found_descriptors, 2)
    matches = [(best.queryIdx, best.trainIdx) for best, next_best in pairs if best.distance < 0.8 * next_best.distance]
    if len(matches) < FEWEST_INLIERS:
        return None
    ours, theirs = np.transpose(matches)
    homography, inliers = cv2.findHomography(points[ours], found[theirs], cv2.USAC_MAGSAC, 5)
    if homography is None or inliers.sum() < FEWEST_INLIERS:
        return None
    x, y, width, height = cv2.boundingRect((picture < 245).astype(np.uint8))
    corners = np.float32([[[x, y], [x + width, y], [x + width, y + height], [x, y + height]]])
    outline = cv2.perspectiveTransform(corners, homography)[0]
    (left, top), (right, bottom) = np.clip([outline.min(0), outline.max(0)], 0, photograph.shape[::-1]) / ENLARGED
    is_sound = cv2.isContourConvex(outline) and ENLARGED * (bottom - top) > photograph.shape[0] / 3
    if not is_sound or bottom - top < LEAST_TALLNESS * (right - left):
        return None
    return round(left), round(top), round(right), round(bottom)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("index", "data", "catalogue"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    products = {each.label: keypoints(each.path) for each in read_data(arguments.catalogue).samples}
    found = [(each, box_around(products[each.label], each.path)) for each in read_data(arguments.data, "test").samples]
    boxed = [(each, box) for each, box in found if box]

    index, labels = kr.Index.open(arguments.index), np.array([each.label for each, _ in boxed])
    results = {
        "whole photographs": index.query_many([each.path for each, _ in boxed]),
        "close boxes": [index.query(each.path, box=box) for each, box in boxed],
    }
    right = {name: (labels == [result.label for result in each]).astype(float) for name, each in results.items()}
    rows = [[name, percent(right[name].mean()), percent(np.mean([r.known for r in results[name]]))] for name in results]
    loss = paired_difference(*right.values(), scenes_of_queries([each for each, _ in boxed]).numbers)
    rows.append(["the boxes' loss", f"{percent(loss.mean)} [{percent(loss.low)}, {percent(loss.high)}]", ""])
    print_table([f"{len(boxed)} of {len(found)} images", "top-1", "answered"], rows)


if __name__ == "__main__":
    main()
