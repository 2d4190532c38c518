"""From JPEG files to embeddings, and a training epoch: ResNet-50 under KSPD against a timm script.

python -m benchmarks.pipeline DATA [--device cuda]
"""

import argparse
import io
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor

from benchmarks.measuring import Work, interleaved, peak_megabytes, print_table
from benchmarks.timm_script import TimmScript
from kspd_retrieval._data import ImageSource, Sample, Splits, View, read_data
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import Runner, fit_to_collection, some_of
from kspd_retrieval._embedding.half import least_cosine
from kspd_retrieval._training import Job, load_recipe

BACKBONE = "resnet50"


def our_epoch(samples: Sequence[Sample], processes: Processes, settings: dict[str, object]) -> Work:
    """The fine-tuning phase of the default recipe, with every stage trained and nothing cached."""
    settings = settings | {"model.backbone": BACKBONE, "data.image_size": 224, "train.head_epochs": 0}
    job = Job(load_recipe("default", settings | {"train.refit": False}), Splits(samples, [], []), processes)
    start, descent = job.phases()
    job.run_phases([start])
    descent.begin(None)

    def epoch() -> None:
        for _ in descent.take_steps(0, 0):
            pass
        descent.read_steps(0)

    return epoch


def rows(peers: dict[str, Work], images: int, rounds: int, device: torch.device) -> Iterator[list[str]]:
    memory = {name: peak_megabytes(work, device) for name, work in peers.items()}  # This also warms them up.
    times = interleaved(peers, rounds, device)
    for name, time in times.items():
        yield [name, f"{images / time:.1f}", f"{times['timm'] / time:.2f}", f"{memory[name]:.0f}"]


def mosaic(samples: Sequence[Sample], seed: int) -> bytes:
    """A JPEG of 5,376 px with real detail at every scale, which is decoded at exactly half."""
    rng, canvas = random.Random(seed), Image.new("RGB", (5376, 5376))
    for corner in itertools.product(range(0, 5376, 336), repeat=2):
        canvas.paste(Image.open(rng.choice(samples).path).resize((336, 336)), corner)
    canvas.save(content := io.BytesIO(), "JPEG", quality=90)
    return content.getvalue()


def embed(runner: Runner, sources: Iterable[ImageSource]) -> Tensor:
    return runner.collect([View(source) for source in sources], ["embedding"], "Embedding").tensors["embedding"]


def shortcuts(runner: Runner, samples: Sequence[Sample]) -> Iterator[list[str]]:
    def in_precision(precision: str) -> Runner:
        return replace(Runner.of(runner.model, runner.processes, precision), half=None)

    paths, large = [sample.path for sample in some_of(samples, 32)], [mosaic(samples, seed) for seed in range(8)]
    plain = in_precision("fp32")
    exact = embed(plain, paths)
    for precision in ("bf16", "fp16"):
        yield [precision, f"{least_cosine(exact, embed(in_precision(precision), paths)):.5f}"]
    whole = embed(plain, (Image.open(io.BytesIO(content)) for content in large))
    yield ["decoding at reduced size", f"{torch.cosine_similarity(whole, embed(plain, large)).min():.5f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--images", type=int, default=192, help="half as many train")
    parser.add_argument("--batch", type=int, default=32, help="in training")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--random-weights", action="store_true", help="for a machine that cannot download any")
    arguments = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False  # The command does this too. The peer's convolutions are in bf16.
    processes, everything = Processes.single(arguments.device), read_data(arguments.data).samples
    # Four images at a time from one class, so that a batch has pairs.
    starts = np.linspace(0, len(everything) - 4, arguments.images // 4, dtype=int)
    samples = [sample for start in starts for sample in everything[start : start + 4]]
    device, pretrained = processes.device, not arguments.random_weights
    header = ["images a second", "times the peer", "peak MB"]

    model = timm.create_model("kspd_net", backbone=BACKBONE, head="joined", pretrained=pretrained, num_classes=0)
    runner = Runner.of(model.eval(), processes)
    fit_to_collection(runner, some_of(samples, 1024))
    script = TimmScript(BACKBONE, pretrained, samples, runner.batch_size, False, device)
    peers = {"timm": script.embed, "ours": partial(embed, runner, [sample.path for sample in samples])}
    print_table(["embedding", *header], rows(peers, len(samples), arguments.rounds, device))
    print_table(["shortcut", "least cosine with the plain way"], shortcuts(runner, samples))

    samples, settings = (
        samples[: len(samples) // 2],
        {"model.pretrained": pretrained, "train.batch_size": arguments.batch},
    )
    script = TimmScript(BACKBONE, pretrained, samples, arguments.batch, True, device)
    peers = {"timm": script.epoch, "ours": our_epoch(samples, processes, settings)}
    print_table(["training", *header], rows(peers, len(samples), arguments.rounds, device))


if __name__ == "__main__":
    main()
