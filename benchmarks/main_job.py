"""The main job: train under Accelerate's launcher, build an index of the train split, and query it.

python -m benchmarks.main_job DATA [KEY=VALUE ...] [--recipe cpu] [--peer CHECKOUT] [--keep FOLDER]

With --peer, the code in that other checkout does the same job first. It is given every core through OMP_NUM_THREADS,
whether or not it would take them itself. The benchmark needs Linux or macOS.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.measuring import print_table
from benchmarks.runs import percent
from kspd_retrieval._data import read_data

QUERIES = 100
HERE = Path(__file__).parents[1]


def row(checkout: Path, data: Path, training: list[str], folder: Path) -> list[str]:
    threads = {} if checkout == HERE else {"OMP_NUM_THREADS": str(torch.get_num_threads())}

    def kspd(*words: object, launched: bool = False) -> str:
        launcher = ["-m", "accelerate.commands.launch"] if launched else []
        command = [sys.executable, *launcher, "-m", "kspd_retrieval", *map(str, words)]
        return subprocess.check_output(command, cwd=checkout, env=os.environ | threads, text=True)

    test = read_data(data, "test").samples
    queries = test[:: max(1, len(test) // QUERIES)][:QUERIES]
    start, used = time.perf_counter(), os.times()
    kspd("train", *training, f"data.root={data}", "--out", folder / "run", launched=True)
    trained = time.perf_counter() - start
    cores = (sum(os.times()[2:4]) - sum(used[2:4])) / trained
    kspd("index", "build", folder / "index", data, "--split", "train", "--model", folder / "run")
    answers = json.loads(kspd("index", "query", folder / "index", *(query.path for query in queries), "--json"))
    whole = time.perf_counter() - start

    metrics = json.loads((folder / "run/metrics.json").read_text())
    right = sum(answer["label"] == query.label for answer, query in zip(answers, queries, strict=True))
    accuracy = [percent(metrics[name]) for name in ("top1", "recall@1", "map@r")]
    return [checkout.name, *accuracy, f"{right} of {len(queries)}", f"{trained:.0f}", f"{cores:.1f}", f"{whole:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", help="KEY=VALUE")
    parser.add_argument("--recipe", default="cpu")
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--keep", type=Path, help="a new folder for the runs and the indexes")
    arguments = parser.parse_args()
    checkouts = [*([arguments.peer.absolute()] if arguments.peer else []), HERE]
    data, training = arguments.data.absolute(), [arguments.recipe, *arguments.settings]
    header = ["code", "top-1", "recall@1", "MAP@R", "queries named rightly", "training, s", "cores busy", "job, s"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).absolute()
        print_table(header, (row(code, data, training, folder / str(i)) for i, code in enumerate(checkouts)))


if __name__ == "__main__":
    main()
