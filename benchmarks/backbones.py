"""What models cost from a JPEG file to its embedding, against tuned scripts for ResNet-18 and DINOv2's class token.

python -m benchmarks.backbones DATA MODEL [MODEL ...]
"""

import argparse
from functools import partial

from benchmarks.measuring import interleaved, print_table
from benchmarks.timm_script import TimmScript
from kspd_retrieval._data import View, read_data
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import Runner, some_of
from kspd_retrieval._models import load_model

SCRIPTS = {"resnet18": {}, "vit_small_patch14_dinov2.lvd142m": {"img_size": 224}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    samples, processes = some_of(read_data(arguments.data).samples, arguments.images), Processes.single(None)
    views = [View(sample.path) for sample in samples]
    runners = {name: Runner.of(load_model(name), processes) for name in arguments.models}
    batch_size = runners[arguments.models[0]].batch_size
    peers = {
        f"a script for {name}": TimmScript(name, True, samples, batch_size, False, processes.device, **options).embed
        for name, options in SCRIPTS.items()
    }
    scripts = list(peers)
    peers |= {name: partial(runner.collect, views, ["embedding"], "Embedding") for name, runner in runners.items()}
    interleaved(peers, 1, processes.device)  # This starts the scripts' workers.
    times = interleaved(peers, arguments.rounds, processes.device)
    rows = [
        [name, f"{len(samples) / time:.1f}", *(f"{times[script] / time:.2f}" for script in scripts)]
        for name, time in times.items()
    ]
    print_table(["model", "images a second", "times the ResNet-18 script", "times the DINOv2 script"], rows)


if __name__ == "__main__":
    main()
