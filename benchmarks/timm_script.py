"""The peer of `benchmarks.pipeline`: timm with its own pooling, as a careful engineer would write it.

It has channels-last, autocast where the device has it, persistent workers that send bytes, pinned memory, a fused
optimizer, and no wait for the device between batches.
"""

import os
from collections.abc import Iterator, Sequence

import timm
import torch
from PIL import Image
from pytorch_metric_learning.losses import MultiSimilarityLoss
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import DataLoader, Dataset

from kspd_retrieval._data import Sample, classes_of
from kspd_retrieval._distributed import cpu_capabilities


class Photographs(Dataset):
    def __init__(self, samples: Sequence[Sample], config: dict, training: bool) -> None:
        numbers = {label: number for number, label in enumerate(classes_of(samples))}
        self.items = [(sample.path, numbers[sample.label]) for sample in samples]
        # It does the work that ours does: a crop and a flip, with no jitter of the colours.
        options = {"is_training": training, "color_jitter": 0, "use_prefetcher": True}
        self.transform = timm.data.create_transform(**config, **options)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, i: int) -> tuple[Tensor, int]:
        path, target = self.items[i]
        return torch.as_tensor(self.transform(Image.open(path).convert("RGB"))), target


class TimmScript:
    def __init__(
        self,
        backbone: str,
        pretrained: bool,
        samples: Sequence[Sample],
        batch_size: int,
        training: bool,
        device: torch.device,
        **options: int,
    ) -> None:
        self.device, on_gpu = device, device.type == "cuda"
        self.model = timm.create_model(backbone, pretrained=pretrained, num_classes=len(classes_of(samples)), **options)
        self.model.to(device, memory_format=torch.channels_last).train(training)
        config = timm.data.resolve_model_data_config(self.model)
        if side := options.get("img_size"):
            config["input_size"] = 3, side, side
        self.mean, self.std = (255 * torch.tensor(config[key], device=device)[:, None, None] for key in ("mean", "std"))
        self.loader = DataLoader(
            Photographs(samples, config, training),
            batch_size,
            shuffle=training,
            num_workers=max(1, min(16, os.cpu_count() or 1) - 1),
            pin_memory=on_gpu,
            persistent_workers=True,
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.pair_loss = MultiSimilarityLoss()
        self.uses_bf16 = torch.cuda.is_bf16_supported() if on_gpu else bool(cpu_capabilities().get("avx512_bf16"))

    def features(self) -> Iterator[tuple[Tensor, Tensor]]:
        for pixels, targets in self.loader:
            pixels, targets = (x.to(self.device, non_blocking=self.device.type == "cuda") for x in (pixels, targets))
            images = ((pixels - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bf16):
                pooled = self.model.forward_head(self.model.forward_features(images), pre_logits=True)
            yield pooled.float(), targets

    @torch.inference_mode()
    def embed(self) -> Tensor:
        return torch.cat([normalize(features) for features, _ in self.features()]).cpu()

    def epoch(self) -> None:
        for features, targets in self.features():
            logits = self.model.get_classifier()(features)
            (cross_entropy(logits, targets, label_smoothing=0.1) + self.pair_loss(features, targets)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
