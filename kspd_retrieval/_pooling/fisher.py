"""The improved Fisher vector (Perronnin, Sánchez and Mensink 2010; on a CNN, Cimpoi et al. 2015)."""

import torch
from torch import Tensor, nn

from .._errors import require_count
from .base import Pool
from .codebook import kmeans
from .vectors import local_descriptors, signed_sqrt

_EM_ROUNDS = 10


class FisherPool(Pool):
    """The gradients of a diagonal Gaussian mixture of `codewords` components, in its means and variances.

    With the posterior `q_m(x)`, the prior `π_m` and `z = (x - μ_m) / σ_m`, they are the means over x of

        q_m z / sqrt(π_m)        and        q_m (z² - 1) / sqrt(2 π_m)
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
        """(..., n, d) to the means of q, q·x and q·x², each (..., M, 1 or d)."""
        means, log_variances = self.means.to(descriptors.dtype), self.log_variances.to(descriptors.dtype)
        precisions, squares = (-log_variances).exp(), descriptors.square()
        constants = self.log_priors - (means.square() * precisions + log_variances).sum(1) / 2
        q = (descriptors @ (means * precisions).T - squares @ precisions.T / 2 + constants).softmax(-1)
        q = q.mT / descriptors.shape[-2]
        return q.sum(-1, keepdim=True), q @ descriptors, q @ squares

    def fit(self, descriptors: Tensor) -> None:
        overall = descriptors.var(0, correction=0)
        # After a ReLU a channel is often all zero within a component. The floor keeps its z in bounds.
        floor = overall.mean() / 10 + 1e-8
        self.means.copy_(kmeans(descriptors, len(self.means)))
        self.log_variances.copy_((overall + floor).log())
        for _ in range(_EM_ROUNDS):
            mass, first, second = self._moments(descriptors)
            mass = mass.clamp_min(1e-6)
            self.means.copy_(first / mass)
            self.log_variances.copy_(((second / mass - self.means.square()).clamp_min(0) + floor).log())
            self.log_priors.copy_(mass[:, 0].log())

    def aggregate(self, x: Tensor) -> Tensor:
        mass, first, second = self._moments(local_descriptors(x))
        means, variances = self.means, self.log_variances.to(x.dtype).exp()
        priors = self.log_priors.to(x.dtype).softmax(0)[:, None]
        at_means = (first - mass * means) / (variances * priors).sqrt()
        at_variances = ((second - 2 * means * first + mass * means.square()) / variances - mass) / (2 * priors).sqrt()
        return torch.cat([at_means, at_variances], 1).flatten(1)

    def normalize(self, pooled: Tensor) -> Tensor:
        return signed_sqrt(pooled)
