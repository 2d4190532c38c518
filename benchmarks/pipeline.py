"""From JPEG files to embeddings, and a training epoch: ResNet-50 under KSPD against a plain timm script.

python -m benchmarks.pipeline DATA [--device cuda]
"""

import argparse
import io
import itertools
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import timm
import torch
from PIL import Image
from pytorch_metric_learning.losses import MultiSimilarityLoss
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.utils.data import DataLoader

import kspd_retrieval as kr
from benchmarks.measuring import Work, interleaved, peak_megabytes, print_table
from kspd_retrieval._data import ImageSource, Sample, Splits, View, classes_of, read_data
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import Runner, fit_to_collection
from kspd_retrieval._training import Job, load_recipe

BACKBONE, BATCH = "resnet50", 32


class Plain(torch.utils.data.Dataset):
    """What people write today: fp32, average pooling, timm's transform in a DataLoader."""

    def __init__(self, samples: Sequence[Sample], training: bool, device: torch.device) -> None:
        self.samples, self.classes, self.device = samples, classes_of(samples), device
        self.model = (
            timm.create_model(BACKBONE, pretrained=True, num_classes=len(self.classes)).to(device).train(training)
        )
        self.transform = timm.data.create_transform(
            **timm.data.resolve_model_data_config(self.model), is_training=training
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, i: int) -> tuple[Tensor, int]:
        return self.transform(Image.open(self.samples[i].path).convert("RGB")), self.classes.index(
            self.samples[i].label
        )

    def features(self) -> Iterator[tuple[Tensor, Tensor]]:
        workers, pinned = min(8, os.cpu_count() or 1), self.device.type == "cuda"
        for x, y in DataLoader(self, BATCH, self.model.training, num_workers=workers, pin_memory=pinned):
            yield self.model.forward_head(self.model.forward_features(x.to(self.device)), True), y.to(self.device)

    @torch.inference_mode()
    def embed(self) -> Tensor:
        return torch.cat([features.cpu() for features, _ in self.features()])

    def epoch(self) -> None:
        for features, y in self.features():
            (cross_entropy(self.model.fc(features), y) + MultiSimilarityLoss()(features, y)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


def our_epoch(samples: Sequence[Sample], processes: Processes) -> Work:
    """Stage two of the default recipe, with every stage trained and nothing cached."""
    settings = {"model.backbone": BACKBONE, "data.image_size": 224, "train.head_epochs": 0, "train.epochs": 1}
    recipe = load_recipe("default", settings | {"train.batch_size": BATCH, "train.refit": False})
    job = Job(recipe, Splits(samples, [], []), processes)
    start, descent = job.phases()
    job.run_phases([start])
    return lambda: job.run_phases([descent])


def rows(peers: dict[str, Work], images: int, rounds: int, device: torch.device) -> Iterator[list[str]]:
    memory = {name: peak_megabytes(work, device) for name, work in peers.items()}
    times = interleaved(peers, rounds, device)
    for name, time in times.items():
        yield [name, f"{1000 * time / images:.1f}", f"{times['plain'] / time:.2f}", f"{memory[name]:.0f}"]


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
    paths, large = [sample.path for sample in samples[::4][:16]], [mosaic(samples, seed) for seed in range(8)]
    pairs = {
        "bf16": (embed(runner, paths), embed(Runner.of(runner.model, runner.processes, "bf16"), paths)),
        "decoding at reduced size": (embed(runner, large), embed(runner, (Image.open(io.BytesIO(b)) for b in large))),
    }
    for name, pair in pairs.items():
        yield [name, f"{cosine_similarity(*pair).min():.4f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--images", type=int, default=192, help="half as many train")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    processes, everything = Processes.single(arguments.device), read_data(arguments.data).samples
    # Four images at a time from one class, so that a batch has pairs.
    starts = np.linspace(0, len(everything) - 4, arguments.images // 4, dtype=int)
    samples = [sample for start in starts for sample in everything[start : start + 4]]
    device, header = processes.device, ["ms an image", "speed", "peak MB"]

    runner = Runner.of(kr.load_model(BACKBONE), processes)
    fit_to_collection(runner, samples)  # So that the embeddings are centred.
    peers = {"plain": Plain(samples, False, device).embed, "ours": partial(embed, runner, [s.path for s in samples])}
    print_table(["embedding", *header], rows(peers, len(samples), arguments.rounds, device))
    print_table(["shortcut", "least cosine with the plain way"], shortcuts(runner, samples))

    samples = samples[: len(samples) // 2]
    peers = {"plain": Plain(samples, True, device).epoch, "ours": our_epoch(samples, processes)}
    print_table(["training", *header], rows(peers, len(samples), arguments.rounds, device))


if __name__ == "__main__":
    main()
