"""Naming old, added and unknown classes, beside the nearest class mean. `open_set.py` has the protocol.

python -m benchmarks.recognition KEEP DATA [DATA ...] [--recipe cpu]

KEEP is a folder for the models and the embeddings, which a second run finds there.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import kspd_retrieval as kr
from benchmarks.measuring import print_table
from benchmarks.open_set import DRAWS, SHOTS, OpenSet
from benchmarks.runs import percent


def figures(task: OpenSet, given: np.ndarray, sureness: np.ndarray) -> list[float]:
    """Return the accuracy on the old classes and on the added ones, and the AUROC of known against unknown."""
    numbers, right = task.numbers[task.queries], given == task.arrays["labels"][task.queries]
    return [right[numbers % 2 == 0].mean(), right[numbers % 4 == 1].mean(), roc_auc_score(numbers % 4 != 3, sureness)]


def by_class_mean(task: OpenSet, gallery: np.ndarray) -> list[float]:
    labels = task.arrays["labels"][gallery]
    names = np.unique(labels)
    means = np.stack([task.vectors[gallery][labels == name].mean(0) for name in names])
    cosines = task.vectors[task.queries] @ (means / np.linalg.norm(means, axis=1, keepdims=True)).T
    return figures(task, names[cosines.argmax(1)], cosines.max(1))


def one_draw(task: OpenSet, shots: int, draw: int, folder: Path) -> list[float]:
    """Return both rules' `figures`, and each calibration's error and its shares of right and of all answers."""
    added = task.added(shots, draw)
    index = kr.Index.build(folder / "index", task.write(task.old, folder / "old.npz"), task.model)
    index.add(task.write(added, folder / "added.npz"))
    results = index.search(task.vectors[task.queries])
    ours = figures(task, np.array([r.label for r in results]), np.array([r.probability for r in results]))

    held_out, measured = np.array_split(np.random.default_rng(draw).permutation(task.queries), 2)
    before = index.evaluate(task.write(measured, folder / "measured.npz"))
    index.calibrate(task.write(held_out, folder / "held-out.npz"), precision=0.9)
    after = index.evaluate(folder / "measured.npz")
    trust = [
        value
        for found in (before, after)
        for value in (found["calibration_error"], (found["precision"] or 0) * found["answered"], found["answered"])
    ]
    return [*by_class_mean(task, np.concatenate([task.old, added])), *ours, *trust]


def row(data: Path, task: OpenSet, shots: int) -> list[object]:
    draws = []
    for draw in range(DRAWS):
        with tempfile.TemporaryDirectory() as folder:
            draws.append(one_draw(task, shots, draw, Path(folder)))
    theirs, ours, before, after = np.mean(draws, 0).reshape(4, 3)
    leads = f"{100 * (ours - theirs)[:2].mean():+.1f}", f"{100 * (ours - theirs)[2]:+.1f}"
    trust = [f"{error:.3f}, {percent(right / given)}, {percent(given)}" for error, right, given in (before, after)]
    return [data.name, shots, *(", ".join(map(percent, rule)) for rule in (theirs, ours)), *leads, *trust]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keep", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--recipe", default="cpu")
    arguments = parser.parse_args()
    tasks = {data: OpenSet.of(data, arguments.recipe, arguments.keep) for data in arguments.data}
    header = ["set", "images", "class mean: old, added, AUROC", "ours", "lead in accuracy", "in AUROC"]
    header += ["own images: calibration error, precision, answered", "held-out images"]
    print_table(header, (row(data, task, shots) for data, task in tasks.items() for shots in SHOTS))


if __name__ == "__main__":
    main()
