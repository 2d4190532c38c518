"""An index that starts from five images and gets the others in ten steps, class by class, against one built at once.

python -m benchmarks.growing DATA
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np

import kspd_retrieval as kr
from benchmarks.measuring import print_table
from benchmarks.runs import percent
from kspd_retrieval._data import read_data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    data = parser.parse_args().data
    samples = read_data(data, "train").samples
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "images.csv")

        def first(count: int) -> Path:
            with table.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([("path", "label"), *((each.path, each.label) for each in samples[:count])])
            return table

        grown, heads = kr.Index.build(Path(scratch, "grown"), first(5)), set()
        for count in np.linspace(5, len(samples), 11, dtype=int)[1:]:
            grown.add(first(count))
            heads.add(grown.info()["fingerprint"])
        whole = kr.Index.build(Path(scratch, "whole"), table)
        indexes = {f"grown, with {len(heads)} refits": grown, "built at once": whole}
        figures = {name: index.evaluate(data, split="test") for name, index in indexes.items()}
    rows = [[name, percent(each["top1"]), percent(each["answered"])] for name, each in figures.items()]
    print_table(["index", "top-1", "answered"], rows)


if __name__ == "__main__":
    main()
