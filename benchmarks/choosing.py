"""What choosing costs: a frozen ResNet-18's fit with the choice of layers and focus, and without any choice.

python -m benchmarks.choosing DATA [--copies N]

With N copies, each training image is listed N times under other names.
"""

import argparse
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.measuring import peak_megabytes, print_table, seconds
from kspd_retrieval._data import Sample, Splits, find_scenes, in_scenes
from kspd_retrieval._distributed import Processes
from kspd_retrieval._training import Caches, Job, choice_for, load_recipe, read_splits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--choice-alone", action="store_true", help="run neither fit")
    arguments = parser.parse_args()
    recipe, processes = load_recipe("cpu", {"data.root": arguments.data, "train.epochs": 0}), Processes.single(None)
    originals = read_splits(recipe).train
    originals = in_scenes(originals, find_scenes(originals).numbers.tolist())

    with tempfile.TemporaryDirectory() as scratch:

        def copied(number: int, sample: Sample) -> Sample:
            path = Path(shutil.copy(sample.path, Path(scratch, f"{number}{sample.path.suffix}")))
            return replace(sample, path=path, scene=sample.scene or str(sample.path))

        splits = Splits([copied(*pair) for pair in enumerate(arguments.copies * originals)], [], [])
        peers = {"the choice alone, with its pass": lambda: choice_for(recipe, splits, processes, Caches())}
        if not arguments.choice_alone:
            peers["a fit that does not choose"] = lambda: Job(recipe, splits, processes).run()
            peers["a fit that chooses"] = lambda: Job.chosen(recipe, splits, processes, Caches()).run()

        def row(name: str) -> list[str]:
            before, times = psutil.Process().memory_info().rss / 2**20, []
            added = peak_megabytes(lambda: times.append(seconds(peers[name], processes.device)))
            return [name, f"{times[0]:.0f}", f"{before + added:,.0f}"]

        print_table([f"{len(splits.train):,} images", "seconds", "the process's peak MB"], map(row, peers))


if __name__ == "__main__":
    main()
