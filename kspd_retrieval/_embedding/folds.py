"""Fits the head again without some of its images, in closed form, to see what it makes of images that are new to it.

Every fit runs on the images' coordinates in one basis, so the backbone and the pools are not run again. The model
itself is left as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .._data import View
from .._pooling import unit
from .classifier import linear_classifier
from .compression import by_classes, by_neighbours
from .fitting import MAX_SAMPLE, fitting_device, sketch, sketch_all, some_of
from .labelled_fit import emphasis_for
from .moments import in_blocks, matmul, moments_of
from .runner import Runner


class Fold(NamedTuple):
    """What one head makes of every image: its unit vector, (images, dim), and its predicted class, (images,)."""

    vectors: np.ndarray
    predicted: np.ndarray


def _basis_of(sample: Tensor) -> Tensor:
    """Return orthonormal rows that span the rows of `sample`. Any such basis will do, and eigenvectors are slow."""
    if len(sample) >= sample.shape[1]:
        return torch.eye(sample.shape[1]).to(sample)
    gram = matmul(sample, sample.T).double()
    gram.diagonal().add_(1e-5 * gram.diagonal().mean() + 1e-12)  # Copies would make it singular.
    return torch.linalg.solve_triangular(torch.linalg.cholesky(gram).to(sample), sample, upper=False)


@dataclass(frozen=True)
class LabelledFolds:
    """Fits heads as `fit_to_classes` does.

    Attributes:
        coordinates: (views, k). The images' plain views come first. Unreadable views are zero.
        owners: The image that each view shows, (views,).
        targets: Each image's class, (images,).
    """

    coordinates: Tensor
    owners: Tensor
    targets: Tensor
    dim: int
    whitening: float
    emphasis: float

    @classmethod
    @torch.no_grad()
    def read(
        cls,
        runner: Runner,
        views: Sequence[View],
        owners: np.ndarray,
        targets: np.ndarray,
        whitening: float,
        unseen: bool,
    ) -> Self:
        """Describe the views. They and their `owners` are as `views_of` returns them."""
        model, device = runner.model, fitting_device(runner.model)
        order = np.array(some_of(range(len(views)), len(views)))
        sampled, rest = order[:MAX_SAMPLE], order[MAX_SAMPLE:]
        described = runner.run_checked([views[i] for i in sampled], ["descriptor"], "Holding out")
        sample, positions = sketch_all(model, described, device)
        basis = _basis_of(sample).T
        coordinates = sample.new_zeros(len(views), basis.shape[1])
        coordinates[sampled[positions]] = matmul(sample, basis)

        described = runner.run_checked([views[i] for i in rest], ["descriptor"], "Holding out")
        others = ((sketch(model, b.tensors["descriptor"]).to(device), torch.tensor(b.positions)) for b in described)
        for block, block_positions in in_blocks(others):
            coordinates[rest[block_positions.numpy()]] = matmul(block, basis)
        shown, classes = (torch.from_numpy(array).to(device) for array in (owners, targets))
        return cls(coordinates, shown, classes, model.neck.out_features, whitening, emphasis_for(model, unseen))

    @property
    def is_read(self) -> np.ndarray:
        return self.coordinates[: len(self.targets)].any(1).cpu().numpy()

    @torch.no_grad()
    def without(self, held: np.ndarray) -> Fold:
        """Fit a head to the images where `held`, (images,), is false."""
        kept = torch.from_numpy(~held).to(self.targets.device)[self.owners]
        seen = self.coordinates[kept], self.targets[self.owners[kept]]
        moments = moments_of(seen, int(self.targets.max()) + 1)
        rows = by_classes(moments, self.dim, self.whitening, self.emphasis)
        vectors = unit(self.coordinates[: len(self.targets)] @ rows.T)
        logits = (vectors @ linear_classifier(moments, rows).T).masked_fill(moments.counts == 0, -torch.inf)
        return Fold(vectors.cpu().numpy(), logits.argmax(1).cpu().numpy())


class UnlabelledFolds:
    """Fits heads as `fit_to_collection` does, to the `sketches` that it returns."""

    def __init__(self, sketches: Tensor, dim: int) -> None:
        self._coordinates, self._dim = matmul(sketches, _basis_of(sketches).T), dim

    def without(self, held: np.ndarray) -> np.ndarray:
        """Fit a head to the images where `held` is false, and return every image's unit vector."""
        rows = by_neighbours(self._coordinates[torch.from_numpy(~held)], self._dim)
        return unit(self._coordinates @ rows.T).cpu().numpy()
