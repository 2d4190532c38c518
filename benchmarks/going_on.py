"""A run that goes on from a model of half of DATA's classes, beside a fresh run on them all.

python -m benchmarks.going_on FOLDER DATA [--recipe cpu] [KEY=VALUE ...]

The settings apply only to the run that goes on. The times include measuring the test split.
"""

import argparse
import json
from pathlib import Path

import kspd_retrieval as kr
from benchmarks.measuring import print_table, seconds
from benchmarks.runs import percent
from kspd_retrieval._data import read_data
from kspd_retrieval._training import parse_overrides


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("data")
    parser.add_argument("settings", nargs="*", help="KEY=VALUE")
    parser.add_argument("--recipe", default="cpu")
    arguments = parser.parse_intermixed_args()
    folder, recipe, data = arguments.folder, arguments.recipe, read_data(arguments.data)
    first_half = data.classes[: len(data.classes) // 2]
    half = [(each.path, each.label) for each in data.split("train") if each.label in first_half]
    kr.train(recipe, data=half, out=folder / "half")
    runs = {"going on": (parse_overrides(arguments.settings), folder / "half"), "fresh": ({}, None)}

    def row(name: str) -> list[str]:
        settings, start = runs[name]
        taken = seconds(lambda: kr.train(recipe, settings, data=arguments.data, out=folder / name, start_from=start))
        return [name, percent(json.loads((folder / name / "metrics.json").read_text())["top1"]), f"{taken:.0f}"]

    print_table(["", "top-1", "seconds"], map(row, runs))


if __name__ == "__main__":
    main()
