"""The names of the tensors on the way from pixels to a class."""

from typing import Literal

from torch import Tensor

Name = Literal[
    "pixels",  # (B, H, W, 3) bytes
    "images",  # (B, 3, H, W), normalised
    "front",  # The activation at the cut, after the backbone's frozen stages
    "earlier_map",  # (B, C, H, W) in the backbone's precision, where two stages are pooled
    "last_map",
    "token",  # (B, C): the backbone's own embedding, which is its class token or its attention pool's output
    "attention",  # (B, 1, H, W): the weight that the token gave to each position of the last map
    "descriptor",  # What the pools give, joined
    "orders",  # (B, orders, size): HORDE's embedding of each higher moment
    "features",  # What the neck gives, and the classifier takes
    "embedding",
    "logits",
    "predicted",  # The number of the likeliest class
]
Tensors = dict[Name, Tensor]

MAPS: tuple[Name, ...] = ("earlier_map", "last_map")
