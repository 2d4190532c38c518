"""Whether the figures that are printed from the train split alone come true on the test split.

python -m benchmarks.figures FOLDER DATA... --recipe cpu
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np

import kspd_retrieval as kr
from kspd_retrieval._data import read_data
from kspd_retrieval._index import BrowsableIndex
from kspd_retrieval._recognition import PRECISION, UNKNOWN_SHARE
from kspd_retrieval._recognition.metrics import BINS


def write_table(file, samples):
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([("path", "label"), *((sample.path, sample.label) for sample in samples)])
    return file


def outcome(answers):
    """Weigh the queries so that exactly one in twenty is of an unknown class."""
    known, right, chances, answered = answers.in_index, answers.right, answers.probabilities, answers.answered
    weights = np.where(known, (1 - UNKNOWN_SHARE) / known.sum(), UNKNOWN_SHARE / (~known).sum())
    order = np.argsort(-chances)
    shares = np.cumsum(weights[order])
    precisions = np.cumsum((weights * right)[order]) / shares
    bins = np.minimum((chances * BINS).astype(int), BINS - 1)
    return {
        "index top-1": right[known].mean(),
        "precision": np.average(right[answered], weights=weights[answered]) if answered.any() else None,
        "answered": weights[answered].sum(),
        "in hindsight": shares[precisions >= PRECISION].max(initial=0),
        "calibration error": np.abs(np.bincount(bins, weights * (chances - right))).sum(),
    }


def measure(data, recipe, settings, folder):
    """Every twentieth class is left out of the model and the index."""
    dataset = read_data(data)
    unknown = set(dataset.classes[10::20]) | {dataset.classes[-1]}
    folder.mkdir(parents=True, exist_ok=True)
    train = write_table(folder / "train.csv", [each for each in dataset.split("train") if each.label not in unknown])
    test = write_table(folder / "test.csv", dataset.split("test"))

    printed = kr.train(recipe, settings, data=train, out=folder / "run", resume=True)
    if not (folder / "index").exists():
        kr.Index.build(folder / "index", train, folder / "run").close()
    with BrowsableIndex.open(folder / "index") as index:
        expected, answers = index.info()["expected"], index.assess(test, None)
    return {
        "printed": printed["top1"],
        "low": printed.intervals["top1"].low,
        "high": printed.intervals["top1"].high,
        "test": kr.evaluate(folder / "index", test)["top1"],
        **{f"expected {name}": expected[name] for name in ("top1", "precision", "answered")},
        **outcome(answers),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--recipe", default="cpu")
    parser.add_argument("--epochs", type=int, default=0)
    options = parser.parse_args()
    for data in options.data:
        folder = options.folder / f"{options.recipe}-{options.epochs}-{data.name}"
        found = measure(data, options.recipe, {"train.epochs": options.epochs}, folder)
        percent = {name: value if value is None else round(100 * value, 1) for name, value in found.items()}
        print(options.recipe, data.name, json.dumps(percent), flush=True)


if __name__ == "__main__":
    main()
