"""Implements the HORDE regulariser (Jacob, Picard, Histace and Klein, ICCV 2019)."""

from typing import Any

import torch
from torch import Tensor, nn

from .._pooling import HORDEPool, create_pool, unit


class HORDE(nn.Module):
    """Computes an embedding of each higher moment of the last feature map, for the metric loss.

    Two classes can have distant means while their local descriptors still overlap. Applying the
    metric loss to the higher moments as well pulls the whole distributions apart.

    Args:
        channels: The number of channels in the last feature map.
        embed_dim: The size of each moment's embedding.
        joined: Whether these embeddings are appended to the model's own. If not, they are used
            only in training.
        options: The options of the `horde` pool.
    """

    def __init__(self, channels: int, embed_dim: int, joined: bool = False, **options: Any) -> None:
        super().__init__()
        pool = create_pool("horde", channels, **options)
        assert isinstance(pool, HORDEPool)
        self.pool = pool
        self.joined = joined
        self.embed_dim = embed_dim
        self.projections = nn.ModuleList(nn.Linear(pool.dim, embed_dim, bias=False) for _ in range(pool.order - 1))
        self.out_features = embed_dim * len(self.projections)

    def forward(self, last_map: Tensor) -> Tensor:
        """Map (B, C, H, W) to embeddings of unit length, (B, order - 1, embed_dim)."""
        moments = self.pool(last_map).split(self.pool.dim, 1)
        embeddings = [project(moment) for project, moment in zip(self.projections, moments, strict=True)]
        stacked = torch.stack(embeddings, 1)
        return unit(stacked.to(torch.promote_types(stacked.dtype, torch.float32)))
