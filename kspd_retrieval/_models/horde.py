"""HORDE as a regulariser (Jacob, Picard, Histace and Klein, ICCV 2019)."""

from typing import Any

import torch
from torch import Tensor, nn

from .._pooling import HORDEPool, create_pool, unit


class HORDE(nn.Module):
    """An embedding of each higher moment of the last map, for the metric loss to act on as well.

    Classes whose means lie apart can still overlap in their local descriptors. Separating the higher
    moments too pulls the whole distributions apart.

    Args:
        joined: Whether the model's embedding includes these. If not, they serve training alone.
        options: Those of the `horde` pool.
    """

    def __init__(self, channels: int, embed_dim: int, joined: bool = False, **options: Any) -> None:
        super().__init__()
        pool = create_pool("horde", channels, **options)
        assert isinstance(pool, HORDEPool)
        self.pool, self.joined, self.embed_dim = pool, joined, embed_dim
        self.projections = nn.ModuleList(nn.Linear(pool.dim, embed_dim, bias=False) for _ in range(pool.order - 1))
        self.out_features = embed_dim * len(self.projections)

    def forward(self, last_map: Tensor) -> Tensor:
        """(B, C, H, W) to (B, order - 1, embed_dim), each at unit length."""
        moments = self.pool(last_map).split(self.pool.dim, 1)
        embeddings = [project(moment) for project, moment in zip(self.projections, moments, strict=True)]
        stacked = torch.stack(embeddings, 1)
        return unit(stacked.to(torch.promote_types(stacked.dtype, torch.float32)))
