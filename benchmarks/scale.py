"""Training on many classes of five small synthetic images, and evaluating many vectors.

python -m benchmarks.scale [--classes 1100 11000] [--vectors 60000]

Each training is a process of its own, whose whole time and peak memory count. It needs Linux or macOS.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import faiss
import numpy as np
from PIL import Image

import kspd_retrieval as kr
from benchmarks.measuring import interleaved, print_table
from benchmarks.runs import percent
from kspd_retrieval._data import Sample
from kspd_retrieval._search import retrieval_metrics

SETTINGS = ["data.image_size=32", "model.backbone=test_resnet", "model.pretrained=false", "train.precision=fp32"]
NOISE = 12


def write_classes(root: Path, classes: int) -> None:
    """A class is a symmetric pattern of sixteen colours. Four noisy copies of it train, and one tests."""
    for number in range(classes):
        rng = np.random.default_rng(number)
        half = rng.uniform(0, 255, (4, 2, 3))
        for copy, split in enumerate(["train"] * 4 + ["test"]):
            pattern = np.concatenate([half, half[:, ::-1]], 1).repeat(8, 0).repeat(8, 1)
            pixels = (pattern + rng.normal(0, NOISE, pattern.shape)).clip(0, 255).astype(np.uint8)
            (folder := root / split / str(number)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{copy}.png")


def trainings(counts: Sequence[int]) -> Iterator[list[str]]:
    times = []
    for classes in counts:
        with tempfile.TemporaryDirectory() as scratch:
            data, run = Path(scratch, "data"), Path(scratch, "run")
            write_classes(data, classes)
            command = [sys.executable, "-m", "kspd_retrieval", "train", "cpu", f"data.root={data}", *SETTINGS]
            start = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen([*command, "--out", run], stdout=sys.stderr).pid, 0)
            times.append(time.perf_counter() - start)
            assert status == 0, "The training failed."
            metrics = json.loads((run / "metrics.json").read_text())
            empty = int((kr.load_model(run).classifier.weight.norm(dim=1) == 0).sum())
        gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        accuracy = [percent(metrics["top1"]), percent(metrics["recall@1"])]
        yield [
            f"{classes:,}",
            str(empty),
            *accuracy,
            f"{times[-1]:.0f}",
            f"{times[-1] / times[0]:.1f}",
            f"{gigabytes:.2f}",
        ]


def evaluations(count: int) -> Iterator[list[str]]:
    """Time the metrics on classes of five. The peer only finds the nine neighbours that recall@8 needs."""
    rng, labels = np.random.default_rng(0), np.arange(count) // 5
    vectors = rng.standard_normal((count // 5 + 1, 512), np.float32)[labels]
    vectors += 2 * rng.standard_normal(vectors.shape, np.float32)
    faiss.normalize_L2(vectors)
    images = [Sample(Path(f"/{i}.jpg"), str(label)) for i, label in enumerate(labels)]
    peers = {
        "FAISS": lambda: faiss.knn(vectors, vectors, 9, faiss.METRIC_INNER_PRODUCT),
        "ours": lambda: retrieval_metrics(images, vectors, images, vectors),
    }
    times = interleaved(peers, 3)
    for name, seconds in times.items():
        yield [name, f"{seconds:.1f}", f"{seconds / times['FAISS']:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, nargs="*", default=[1100, 11000])
    parser.add_argument("--vectors", type=int, default=60000, help="0 leaves the evaluation out")
    arguments = parser.parse_args()
    header = ["classes", "with no classifier", "top-1", "recall@1", "seconds", "ratio", "peak GB"]
    print_table(header, trainings(arguments.classes))
    if arguments.vectors:
        print_table([f"{arguments.vectors:,} vectors", "seconds", "ratio"], evaluations(arguments.vectors))


if __name__ == "__main__":
    main()
