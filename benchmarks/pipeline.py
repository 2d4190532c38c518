"""From JPEG files to embeddings, and a training epoch: ResNet-50 under KSPD against a plain timm script.

python -m benchmarks.pipeline DATA [--device cuda]
"""

import argparse
import os
from collections.abc import Iterator, Sequence
from functools import partial

import timm
import torch
from PIL import Image
from pytorch_metric_learning.losses import MultiSimilarityLoss
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.utils.data import DataLoader

import kspd_retrieval as kr
from benchmarks.measuring import Work, interleaved, peak_megabytes, print_table
from kspd_retrieval._data import Sample, Splits, classes_of, read_data
from kspd_retrieval._embedding import Feed, Processes, View, collect, fit_to_collection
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


def our_epoch(samples: Sequence[Sample], processes: Processes, precision: str) -> Work:
    """Stage two of the default recipe, with every stage trained and nothing cached."""
    settings = {"model.backbone": BACKBONE, "data.image_size": 224, "train.head_epochs": 0, "train.epochs": 1}
    recipe = load_recipe("default", settings | {"train.batch_size": BATCH, "train.precision": precision})
    trainer = Job(recipe, Splits(samples, [], []), processes).trainer()
    trainer.prepare()

    def epoch() -> None:
        trainer.progress.stage, trainer.progress.step = 2, 0
        trainer.train()

    return epoch


def rows(peers: dict[str, Work], images: int, rounds: int, device: torch.device) -> Iterator[list[str]]:
    memory = {name: peak_megabytes(work, device) for name, work in peers.items()}
    times = interleaved(peers, rounds, device)
    for name, time in times.items():
        yield [name, f"{1000 * time / images:.1f}", f"{times['plain'] / time:.2f}", f"{memory[name]:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--images", type=int, default=192, help="half as many train")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    processes, dataset = Processes.single(arguments.device), read_data(arguments.data)
    groups = [[sample for sample in dataset.samples if sample.label == name] for name in dataset.classes]
    samples = [
        group[i] for start in range(0, 24, 4) for group in groups for i in range(start, start + 4) if i < len(group)
    ]
    samples, device, header = samples[: arguments.images], processes.device, ["ms an image", "speed", "peak MB"]

    model, views = kr.load_model(BACKBONE), [View(sample.path) for sample in samples]
    fit_to_collection(Feed(model, processes), samples)  # So that the embeddings are centred.
    ours = {
        p: partial(lambda p: collect(Feed(model, processes, p).embed(views)).tensors[0], p) for p in ("fp32", "bf16")
    }
    peers = {"plain": Plain(samples, False, device).embed} | {f"ours, {name}": work for name, work in ours.items()}
    print_table(["embedding", *header], rows(peers, len(samples), arguments.rounds, device))
    cosines = cosine_similarity(ours["fp32"](), ours["bf16"]())
    print(f"\nCosine of bf16 with fp32: mean {cosines.mean():.4f}, least {cosines.min():.4f}")

    samples = samples[: len(samples) // 2]
    peers = {"plain": Plain(samples, True, device).epoch}
    peers |= {f"ours, {precision}": our_epoch(samples, processes, precision) for precision in ("auto", "fp32")}
    print_table(["training", *header], rows(peers, len(samples), arguments.rounds, device))


if __name__ == "__main__":
    main()
