"""What each backbone costs under KSPD, from a JPEG file to its embedding.

python -m benchmarks.backbones DATA
"""

import argparse
from functools import partial

from benchmarks.measuring import interleaved, print_table
from kspd_retrieval._data import View, read_data
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import Runner, some_of
from kspd_retrieval._models import load_model

BACKBONES = [("resnet18", 224), ("vit_small_patch14_dinov2.lvd142m", 224), ("vgg16", 224), ("vgg16", 448)]
IMAGES = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    views = [View(sample.path) for sample in some_of(read_data(parser.parse_args().data).samples, IMAGES)]
    processes = Processes.single(None)
    runners = {
        f"{name} at {size} px": Runner.of(load_model(name, image_size=size), processes) for name, size in BACKBONES
    }
    peers = {name: partial(runner.collect, views, ["embedding"], "Embedding") for name, runner in runners.items()}
    times = interleaved(peers, 3, processes.device)
    first = next(iter(times.values()))
    rows = [[name, f"{1000 * time / IMAGES:.0f}", f"{time / first:.1f}"] for name, time in times.items()]
    print_table(["backbone", "ms an image", "times the first"], rows)


if __name__ == "__main__":
    main()
