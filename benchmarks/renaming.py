"""Renaming a class and undoing that, for two sizes of class in two sizes of index. The vectors are random.

python -m benchmarks.renaming [--sizes 30000 300000]
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import kspd_retrieval as kr
from benchmarks.measuring import print_table, seconds

CLASSES = {"small": 20, "large": 200}


def timings(folder: Path, rows: int) -> list[float]:
    """The other classes have 100 images each, and every class has a column."""
    labels = [label for label, size in CLASSES.items() for _ in range(size)]
    labels += [f"class{row // 100}" for row in range(rows - len(labels))]
    vectors = np.random.default_rng(0).standard_normal((rows, 512), np.float32)
    with kr.Index.build(folder, {"embeddings": vectors, "labels": labels}, preset="exact") as index:
        index.set_classes({label: {"price": 1} for label in set(labels)})
        medians = []
        for label in CLASSES:
            turns = [(seconds(partial(index.rename, label, "renamed")), seconds(index.undo)) for _ in range(9)]
            medians += map(statistics.median, zip(*turns, strict=True))
        return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=[30_000, 300_000])
    sizes = parser.parse_args().sizes
    with tempfile.TemporaryDirectory() as scratch:
        first, second = (timings(Path(scratch, str(rows)), rows) for rows in sizes)
    names = [f"{action}, {size} images" for size in CLASSES.values() for action in ("rename", "undo")]
    rows = [
        [name, f"{1000 * a:.0f}", f"{1000 * b:.0f}", f"{b / a:.2f}"]
        for name, a, b in zip(names, first, second, strict=True)
    ]
    print_table(["ms", *(f"{size:,} rows" for size in sizes), "ratio"], rows)


if __name__ == "__main__":
    main()
