"""The GPU's tests and benchmarks as one report in Markdown. It downloads nothing.

make gpu-report > report.md

The weights are random, and the photographs are cut from scikit-learn's, which changes no speed. It does change the
errors and the cosines: with a network, add --pretrained. `--device cpu --images 32` tries the report itself.
"""

import argparse
import os
import platform
import random
import subprocess
import sys
import tempfile
import time
from importlib.metadata import distributions
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.measuring import print_table

CLASSES, SIZE = 64, (500, 375)
SECONDS_FOR_A_PART = 900
PACKAGES = {"torch", "triton", "timm", "faiss-gpu", "faiss-cpu", "pillow"}


def write_photographs(folder: Path, count: int) -> None:
    """Write JPEG files of ImageNet's usual size. There are 256 pictures, each under several names."""
    rng, originals = random.Random(0), list(map(Image.fromarray, load_sample_images().images))
    files: list[Path] = []
    for number in range(count):
        files.append(file := folder / f"class{number % min(CLASSES, count // 4)}" / f"{number}.jpg")
        file.parent.mkdir(exist_ok=True)
        if number >= 256:
            os.link(files[number % 256], file)
            continue
        original, share = rng.choice(originals), rng.uniform(0.5, 1)
        left, top = (rng.uniform(0, side * (1 - share)) for side in original.size)
        box = left, top, left + share * original.width, top + share * original.height
        original.resize(SIZE, box=box).save(file, quality=90)


def describe(device: torch.device) -> None:
    facts = {"system": platform.platform(), "Python": platform.python_version(), "cores": os.cpu_count()}
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts |= {"GPU": f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"}
        facts |= {"CUDA": torch.version.cuda}
    facts |= {package.name: package.version for package in distributions() if package.name.lower() in PACKAGES}
    print_table(["this machine", ""], facts.items())


def run(title: str, *arguments: object) -> bool:
    """A part that fails does not stop the others."""
    print(f"\n## {title}\n", flush=True)
    start, command = time.perf_counter(), [sys.executable, "-m", *map(str, arguments)]
    try:
        passed = subprocess.run(command, stderr=subprocess.STDOUT, timeout=SECONDS_FOR_A_PART).returncode == 0
    except subprocess.TimeoutExpired:
        passed = False
    print(f"\n{'Done in' if passed else 'FAILED after'} {time.perf_counter() - start:.0f} s.", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--images", type=int, default=16_384, help="half as many train")
    parser.add_argument("--pretrained", action="store_true")
    arguments = parser.parse_args()
    on_gpu = arguments.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device. Check the driver with nvidia-smi, and that torch is a CUDA build.")
    if not arguments.pretrained:
        os.environ["HF_HUB_OFFLINE"] = "1"
    print("# GPU report")
    describe(arguments.device)
    with tempfile.TemporaryDirectory() as photos:
        write_photographs(Path(photos), arguments.images)
        shared = [photos, "--device", arguments.device, *([] if arguments.pretrained else ["--random-weights"])]
        sizes = ["--images", arguments.images, "--batch", min(128, arguments.images // 2)]
        passed = [
            run("Tests", "pytest", "--noconftest", "-q", "--tb=short", "tests/gpu"),
            run("The matrix square root", "benchmarks.matrix", *shared, "--rounds", 9 if on_gpu else 1),
            run("From JPEG files", "benchmarks.pipeline", *shared, *sizes, "--rounds", 2 if on_gpu else 1),
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
