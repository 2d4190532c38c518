"""The improved Fisher vector (Perronnin, Sánchez and Mensink 2010; Cimpoi et al. 2015 for CNNs)."""

import torch
from torch import Tensor, nn

from .._errors import require_count
from .base import Pool
from .codebook import kmeans
from .vectors import local_descriptors, signed_sqrt

_EM_ROUNDS = 10


class FisherPool(Pool):
    """Describes how the local descriptors x deviate from a learned mixture of diagonal Gaussians.

    Component m has the prior `π_m`, the mean `μ_m` and the deviation `σ_m`. Let `q_m(x)` be its
    posterior, and `z = (x - μ_m) / σ_m`. The gradients of the log-likelihood with respect to the
    component's mean and deviation are then the means over positions of

        q_m z / sqrt(π_m)        and        q_m (z² - 1) / sqrt(2 π_m)

    The output is these 2·M·d values, after a signed square root and at unit length.

    Args:
        in_channels: The number of channels in the feature map.
        reduce_to: A wider map is first reduced to this many channels, by a learned 1x1
            convolution. 0 keeps all channels. d is the number that remain.
        codewords: M, the number of components in the mixture.
    """

    pool_type = "fisher"

    def __init__(self, in_channels: int, *, reduce_to: int = 512, codewords: int = 16) -> None:
        super().__init__(in_channels, reduce_to)
        require_count("codewords", codewords)
        self.set_size(2 * codewords * self.channels)
        self.means = nn.Parameter(torch.randn(codewords, self.channels) / self.channels**0.5)
        self.log_variances = nn.Parameter(torch.zeros(codewords, self.channels))
        self.log_priors = nn.Parameter(torch.zeros(codewords))

    def _moments(self, descriptors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the means of q, q·x and q·x² over the local descriptors (..., n, d).

        Their shapes are (..., M, 1), (..., M, d) and (..., M, d).
        """
        means = self.means.to(descriptors.dtype)
        log_variances = self.log_variances.to(descriptors.dtype)
        precisions = (-log_variances).exp()
        squares = descriptors.square()
        # The square (x - μ)² is multiplied out, so that no tensor (..., n, M, d) is needed.
        constants = self.log_priors - (means.square() * precisions + log_variances).sum(1) / 2
        log_joint = descriptors @ (means * precisions).T - squares @ precisions.T / 2 + constants
        q = log_joint.softmax(-1)
        q = q.mT / descriptors.shape[-2]
        return q.sum(-1, keepdim=True), q @ descriptors, q @ squares

    def fit(self, descriptors: Tensor) -> None:
        """Fit the mixture by expectation-maximisation, starting from k-means."""
        overall_variances = descriptors.var(0, correction=0)
        # After a ReLU, a channel is often all zero within a component. Adding a floor to the
        # variances keeps that channel's z bounded.
        floor = overall_variances.mean() / 10 + 1e-8
        self.means.copy_(kmeans(descriptors, len(self.means)))
        self.log_variances.copy_((overall_variances + floor).log())
        for _ in range(_EM_ROUNDS):
            mass, first, second = self._moments(descriptors)
            mass = mass.clamp_min(1e-6)
            self.means.copy_(first / mass)
            variances = (second / mass - self.means.square()).clamp_min(0)
            self.log_variances.copy_((variances + floor).log())
            self.log_priors.copy_(mass[:, 0].log())

    def aggregate(self, x: Tensor) -> Tensor:
        mass, first, second = self._moments(local_descriptors(x))
        means = self.means
        variances = self.log_variances.to(x.dtype).exp()
        priors = self.log_priors.to(x.dtype).softmax(0)[:, None]
        mean_gradients = (first - mass * means) / (variances * priors).sqrt()
        centred_second = second - 2 * means * first + mass * means.square()
        deviation_gradients = (centred_second / variances - mass) / (2 * priors).sqrt()
        return torch.cat([mean_gradients, deviation_gradients], 1).flatten(1)

    def normalize(self, pooled: Tensor) -> Tensor:
        return signed_sqrt(pooled)
