"""Names the tensors that a model computes, in order from the pixels to the predicted class."""

from typing import Literal

from torch import Tensor

Name = Literal[
    "pixels",  # (B, H, W, 3): the decoded images, as bytes
    "images",  # (B, 3, H, W): the normalised images
    "front",  # The activation after the backbone's frozen stages; see `Cut`
    "earlier_map",  # (B, C, H, W): the earlier feature map, if two stages are pooled
    "last_map",  # (B, C, H, W): the last feature map. Both are in the backbone's precision.
    "token",  # (B, C): the backbone's own embedding, from its class token or attention pool
    "attention",  # (B, 1, H, W): the token's attention to each position of the last map
    "descriptor",  # (B, size): the pools' outputs, followed by the token if it is joined
    "orders",  # (B, orders, size): HORDE's embedding of each higher moment
    "features",  # (B, size): the neck's output, which is the classifier's input
    "embedding",  # (B, size): the vector of unit length that is searched
    "logits",  # (B, classes)
    "predicted",  # (B,): the index of the likeliest class
]
Tensors = dict[Name, Tensor]
Origin = int | Name  # See `Backbone.origins`.

MAPS: tuple[Name, ...] = ("earlier_map", "last_map")
