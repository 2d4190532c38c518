"""Defines the model's last layer, which maps the neck's output to logits."""

import torch
from torch import Tensor, nn

from .neck import require_room


class Classifier(nn.Linear):
    """A linear layer for inputs of about unit length. It ignores autocast.

    It multiplies its input by `scale`, so that one learning rate suits any input size.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        remedy = "Lower embed_dim, or set the softmax weight to 0."
        require_room("classifier", in_features, out_features, remedy)
        super().__init__(in_features, out_features)

    @property
    def scale(self) -> float:
        return min(16.0, 16 * (512 / self.in_features) ** 0.5)

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.to(self.weight.dtype) * self.scale)

    def set_linear(self, weight: Tensor, bias: Tensor) -> None:
        """Set the parameters so that the logits are `input @ weight.T + bias`."""
        self.load_state_dict({"weight": weight / self.scale, "bias": bias})
