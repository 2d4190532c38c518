"""A catalogue's index is taught five photographs a class, and retrained. The test split checks what it printed.

python -m benchmarks.retraining FOLDER CATALOGUE DATA [--seed 0]

The photographs are drawn at random from DATA's train split. The index would fit its head again by itself as it grows.
That is turned off, so that `retrain` has the catalogue's model to compare with.
"""

import argparse
from pathlib import Path

import numpy as np

import kspd_retrieval as kr
from benchmarks.measuring import print_table
from benchmarks.one_picture import answers, built
from benchmarks.runs import percent
from kspd_retrieval._data import read_data, scenes_of_queries
from kspd_retrieval._index import head
from kspd_retrieval._search import Estimate, paired_difference

WORSE = {"train.epochs": 0, "model.pool": "avg", "model.pretrained": False, "data.image_size": 64}


def lead_of(lead: Estimate) -> str:
    return f"{100 * lead.mean:+.1f} [{100 * lead.low:+.1f}, {100 * lead.high:+.1f}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("catalogue")
    parser.add_argument("data")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    data, head.REFITS_UP_TO = read_data(arguments.data), 0
    train, test = data.split("train"), data.split("test")
    train = [train[i] for i in np.random.default_rng(arguments.seed).permutation(len(train))]
    taught = [pair for label in data.classes for pair in [(s.path, label) for s in train if s.label == label][:5]]
    pictures = sorted(read_data(arguments.catalogue).samples, key=lambda each: str(each.label))
    index: kr.Index = built(arguments.folder / "whole", pictures).copy(arguments.folder / f"taught-{arguments.seed}")
    index.add(taught)
    before, rows = answers(index, test), []
    for name, options in {"worse on purpose": ("cpu", WORSE), "the default": ()}.items():
        said = index.retrain(*options)
        figures = [percent(said[model]["top1"]) for model in ("old", "new")]
        rows.append([f"printed: {name}", *figures, lead_of(Estimate(**said["lead"])), said["promoted"]])
        print(*rows[-1], f"on {said['queries']} images", flush=True)
    after = answers(index, test)
    real = paired_difference(after[0], before[0], scenes_of_queries(test).numbers)
    rows.append(["the test split", percent(before[0].mean()), percent(after[0].mean()), lead_of(real), ""])
    print_table(["top-1", "old", "new", "lead", "promoted"], rows)
    for right, answered, _ in (before, after):
        print(f"Answered {percent(answered.mean())}, at a precision of {percent(right[answered > 0].mean())}.")


if __name__ == "__main__":
    main()
