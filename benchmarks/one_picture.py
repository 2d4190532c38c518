"""An index of one picture a class, asked with photographs, beside DINOv2's class token and beside SIFT alone.

python -m benchmarks.one_picture FOLDER CATALOGUE PHOTOGRAPHS [--split test] [--no-refit]

FOLDER keeps the indexes and the outcomes, so that a later call repeats nothing.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
from sklearn.metrics import roc_auc_score

import kspd_retrieval as kr
from benchmarks.bare_index import DINO, kept
from benchmarks.measuring import print_table, seconds
from benchmarks.runs import percent
from kspd_retrieval._data import Preprocessing, Sample, in_background, read_data, read_image, scenes_of_queries
from kspd_retrieval._search import estimate


class ClassToken:
    """DINOv2-small at 224 px, on the whole picture."""

    def __init__(self) -> None:
        self._net = timm.create_model(DINO, pretrained=True, num_classes=0, img_size=224).eval()
        self._mean, self._std = (torch.tensor(self._net.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))

    @torch.no_grad()
    def __call__(self, paths: Sequence[Path]) -> np.ndarray:
        pixels = torch.from_numpy(np.stack(list(map(Preprocessing(224, 224, 1, "border", "bicubic").pixels, paths))))
        batches = ((pixels.permute(0, 3, 1, 2) / 255 - self._mean) / self._std).split(8)
        return torch.nn.functional.normalize(torch.cat(list(map(self._net, batches)))).numpy()


def root_sift(path: Path, least_side: int) -> tuple[np.ndarray, np.ndarray]:
    grey = np.asarray(read_image(path).convert("L"))
    scale = max(1, least_side / max(grey.shape))
    grey = cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
    points, descriptors = cv2.SIFT.create(1000).detectAndCompute(grey, None)
    return np.float32([point.pt for point in points]), np.sqrt(descriptors / descriptors.sum(1, keepdims=True))


def inliers(catalogue: list[tuple[np.ndarray, np.ndarray]], path: Path) -> list[int]:
    """Mutual matches under a ratio of 0.9, that agree on a homography within 5 px. Every picture is compared."""
    (points, descriptors), counts = root_sift(path, 520), []
    for their_points, theirs in catalogue:
        cosines = descriptors @ theirs.T
        rows, nearest = np.arange(len(points)), cosines.argmax(1)
        best, is_mutual = cosines[rows, nearest], cosines.argmax(0)[nearest] == rows
        cosines[rows, nearest] = 0
        is_kept, mask = is_mutual & (1 - best < 0.81 * (1 - cosines.max(1))), None
        if is_kept.sum() >= 4:
            _, mask = cv2.findHomography(their_points[nearest[is_kept]], points[is_kept], cv2.USAC_MAGSAC, 5)
        counts.append(0 if mask is None else int(mask.sum()))
    return counts


def by_sift(pictures: list[Path], photographs: list[Path]) -> list[list[int]]:
    return list(in_background(partial(inliers, [root_sift(path, 400) for path in pictures]), photographs))


def by_token(pictures: list[Path], photographs: list[Path]) -> np.ndarray:
    embed = ClassToken()
    return embed(photographs) @ embed(pictures).T


def row_of_a_peer(scores: np.ndarray, truths: np.ndarray) -> list[str]:
    """A peer has no threshold of its own. It gets the best one, chosen on these very queries."""
    right, is_first_half = scores.argmax(1) == truths, truths % 2 == 0
    ends = np.unique(scores.max(1))
    answered = max((np.mean(scores.max(1) >= t) for t in ends if right[scores.max(1) >= t].mean() >= 0.9), default=0)
    auroc = roc_auc_score(is_first_half, scores[:, ::2].max(1))
    return [
        percent(right.mean()),
        percent(auroc),
        "",
        f"({percent(answered)})",
        "",
        percent(right[~is_first_half].mean()),
    ]


def answers(index: kr.Index, queries: Sequence[Sample]) -> np.ndarray:
    """Return for each query whether it is right, whether it is answered, and its probability."""
    results = index.query_many([each.path for each in queries])
    return np.array([(r.label == q.label, r.known, r.probability) for r, q in zip(results, queries, strict=True)]).T


def built(folder: Path, pictures: Sequence[Sample]) -> kr.Index:
    if not folder.exists():
        taken = seconds(lambda: kr.Index.build(folder, [(each.path, each.label) for each in pictures]).close())
        print(f"{len(pictures)} pictures were built in {taken:.0f} s.", flush=True)
    return kr.Index.open(folder)


def after_adding(half: Path, others: Sequence[Sample], queries: Sequence[Sample], refits: bool) -> np.ndarray:
    """An index fits its head again at the 32nd picture, unless it has been given a model, such as its own."""
    with kr.Index.open(half).copy(grown := half.with_name(f"grown-{refits}")) as index:
        if not refits:
            index.rebuild(half)
        for each in others:
            index.add_image(each.path, each.label)
    return answers(kr.Index.open(grown), queries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("catalogue")
    parser.add_argument("photographs")
    parser.add_argument("--split")
    parser.add_argument("--no-refit", action="store_true", help="Keep the first head while the other half is added.")
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    pictures = sorted(read_data(arguments.catalogue).samples, key=lambda each: str(each.label))
    queries = read_data(arguments.photographs, arguments.split).samples
    truths = np.array([[each.label for each in pictures].index(query.label) for query in queries])
    is_known = truths % 2 == 0

    whole = built(folder / "whole", pictures)
    right, answered, _ = kept(folder / "whole.npy", lambda: answers(whole, queries))
    _, accepted, chances = kept(folder / "half.npy", lambda: answers(built(folder / "half", pictures[::2]), queries))
    of_others = [query for query, known in zip(queries, is_known, strict=True) if not known]
    adding = partial(after_adding, folder / "half", pictures[1::2], of_others, not arguments.no_refit)
    added, _, _ = kept(folder / f"added{'-no-refit' * arguments.no_refit}.npy", adding)
    top1 = estimate(right, scenes_of_queries(queries).numbers)
    figures = roc_auc_score(is_known, chances), accepted[~is_known].mean(), answered.mean()
    ours = [*figures, right[answered > 0].mean(), added.mean()]
    rows = [["kspd", f"{percent(top1.mean)} [{percent(top1.low)}, {percent(top1.high)}]", *map(percent, ours)]]
    print(*rows[0], {name: whole.info()["expected"][name] for name in ("top1", "answered", "precision")}, flush=True)

    paths = [each.path for each in pictures], [each.path for each in queries]
    for name, peer in {"DINOv2's class token": by_token, "SIFT alone": by_sift}.items():
        rows.append([name, *row_of_a_peer(kept(folder / f"{peer.__name__}.npy", partial(peer, *paths)), truths)])
    print_table(["", "top-1", "AUROC", "strangers accepted", "answered", "precision", "top-1 of the added"], rows)


if __name__ == "__main__":
    main()
