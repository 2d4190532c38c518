"""Implements Tensor Sketch, which compresses an outer product to a short random vector."""

import torch
from torch import Tensor, nn

from .vectors import random_signs


class TensorSketch(nn.Module):
    """Averages a Tensor Sketch of `x ⊗ ... ⊗ x` over the local descriptors (Pham and Pagh 2013).

    A count sketch adds each value, with a random sign, into a random bucket. The sketch of an outer
    product is the circular convolution of its factors' sketches, so the product is never formed.
    """

    buckets: Tensor
    signs: Tensor

    def __init__(self, channels: int, dim: int, order: int) -> None:
        super().__init__()
        self.dim = dim
        self.register_buffer("buckets", torch.randint(dim, (order, channels)))
        self.register_buffer("signs", random_signs(order, channels))

    def forward(self, descriptors: Tensor) -> Tensor:
        """Map local descriptors (B, n, channels) to the orders from 2 up, (B, order - 1, dim)."""
        zeros = descriptors.new_zeros(*descriptors.shape[:2], self.dim)
        spectrum = None
        mean_spectra = []
        for buckets, signs in zip(self.buckets, self.signs, strict=True):
            # Multiplying the Fourier transforms of the count sketches convolves them.
            places = buckets.expand_as(descriptors)
            factor = torch.fft.rfft(zeros.scatter_add(2, places, descriptors * signs))
            spectrum = factor if spectrum is None else spectrum * factor
            mean_spectra.append(spectrum.mean(1))
        return torch.fft.irfft(torch.stack(mean_spectra[1:], 1), self.dim)
