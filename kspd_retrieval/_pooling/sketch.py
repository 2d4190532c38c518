"""Sketches: short random vectors that keep inner products in expectation."""

import torch
from torch import Tensor, nn

from .vectors import random_signs


class TensorSketch(nn.Module):
    """The mean over positions of a Tensor Sketch of `x ⊗ ... ⊗ x` (Pham and Pagh 2013).

    A count sketch adds each value, with a random sign, into a random bucket. The sketch of an outer
    product is the circular convolution of its factors' sketches, so the product itself is never formed.
    """

    buckets: Tensor
    signs: Tensor

    def __init__(self, channels: int, dim: int, order: int) -> None:
        super().__init__()
        self.dim = dim
        self.register_buffer("buckets", torch.randint(dim, (order, channels)))
        self.register_buffer("signs", random_signs(order, channels))

    def forward(self, descriptors: Tensor) -> Tensor:
        """(B, n, channels) to (B, order - 1, dim): the orders from 2 up."""
        empty = descriptors.new_zeros(*descriptors.shape[:2], self.dim)
        spectrum, means = None, []
        for buckets, signs in zip(self.buckets, self.signs, strict=True):
            factor = torch.fft.rfft(empty.scatter_add(2, buckets.expand_as(descriptors), descriptors * signs))
            spectrum = factor if spectrum is None else spectrum * factor
            means.append(spectrum.mean(1))
        return torch.fft.irfft(torch.stack(means[1:], 1), self.dim)
