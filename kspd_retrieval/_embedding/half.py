"""Embedding in fp16, once the images at hand have shown that it changes nothing that matters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._console import say
from .._models import Encoder, Name, Tensors

TRIAL_IMAGES = 32
# The aim is 0.999 for every image, and the trial sees only a few.
LEAST_COSINE = 0.9995
_FINAL_OUTPUTS = {"embedding", "logits", "predicted"}


def least_cosine(exact: Tensor, rounded: Tensor) -> float:
    """Of the worst pair of rows. They are centred first, since what all images share would hide an error."""
    mean = exact.mean(0)
    return torch.cosine_similarity(exact - mean, rounded - mean).min().item()


class HalfPrecision:
    """Stands in for an fp32 encoder. The first images run both ways, and get the fp32 result.

    Whatever is fitted or cached stays in fp32, since only a finished embedding can be judged.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._full, self._half = encoder, Encoder(encoder.model, "fp16")
        self._trial: list[tuple[Tensor, Tensor]] = []
        self.is_used: bool | None = None  # None during the trial.

    def __call__(self, inputs: Tensors, outputs: Sequence[Name]) -> Tensors:
        if self.is_used is False or "pixels" not in inputs or not _FINAL_OUTPUTS.issuperset(outputs):
            return self._full(inputs, outputs)
        if self.is_used:
            return self._half(inputs, outputs)
        found = self._full(inputs, ["embedding", *outputs])
        self._trial = [*self._trial, (found["embedding"], self._half(inputs, ["embedding"])["embedding"])]
        exact, rounded = map(torch.cat, zip(*self._trial, strict=True))
        if len(exact) >= TRIAL_IMAGES:
            self.is_used = least_cosine(exact, rounded) >= LEAST_COSINE
            if not self.is_used:
                say("This model's embeddings change too much in half precision, so they are made in fp32.")
        return {name: found[name] for name in outputs}
