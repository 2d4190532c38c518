"""Switches embedding to fp16, after a trial has shown that the embeddings barely change."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._console import say
from .._models import Encoder, Name, Tensors

TRIAL_IMAGES = 32
# The aim is 0.999 for every image. The limit is stricter, because the trial sees only a few.
LEAST_COSINE = 0.9995
_FINAL_OUTPUTS = {"embedding", "logits", "predicted"}


def least_cosine(exact: Tensor, rounded: Tensor) -> float:
    """Return the lowest cosine between a row of `exact` and the same row of `rounded`.

    The rows are centred first, because a component that all images share would hide an error.
    """
    mean = exact.mean(0)
    return torch.cosine_similarity(exact - mean, rounded - mean).min().item()


class HalfPrecision:
    """Replaces an fp32 encoder, and runs its backbone in fp16 if that passes a trial.

    During the trial, the first images run in both precisions, and the fp32 result is returned.
    Only a finished embedding can be judged in this way. So intermediate outputs, which are used
    for fitting and caching, always stay in fp32.

    Attributes:
        is_used: Whether fp16 is in use. It is None until the trial has ended.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._full = encoder
        self._half = Encoder(encoder.model, "fp16")
        self._trial: list[tuple[Tensor, Tensor]] = []  # Each batch's embeddings, in fp32 and fp16.
        self.is_used: bool | None = None

    def __call__(self, inputs: Tensors, outputs: Sequence[Name]) -> Tensors:
        is_eligible = "pixels" in inputs and _FINAL_OUTPUTS.issuperset(outputs)
        if self.is_used is False or not is_eligible:
            return self._full(inputs, outputs)
        if self.is_used:
            return self._half(inputs, outputs)
        found = self._full(inputs, ["embedding", *outputs])
        self._add_to_trial(found["embedding"], self._half(inputs, ["embedding"])["embedding"])
        return {name: found[name] for name in outputs}

    def _add_to_trial(self, exact: Tensor, rounded: Tensor) -> None:
        """Record one batch, and end the trial if it has now seen enough images."""
        self._trial = [*self._trial, (exact, rounded)]
        exact_batches, rounded_batches = zip(*self._trial, strict=True)
        if sum(map(len, exact_batches)) < TRIAL_IMAGES:
            return
        cosine = least_cosine(torch.cat(exact_batches), torch.cat(rounded_batches))
        self.is_used = cosine >= LEAST_COSINE
        if not self.is_used:
            say("This model's embeddings change too much in half precision, so they are made in fp32.")
