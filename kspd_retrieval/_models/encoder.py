"""A model as a plain module from named tensors to named tensors: what is trained, cached, exported and served."""

from collections.abc import Mapping, Sequence

import torch
from timm.data import resolve_model_data_config
from torch import Tensor, nn

from .._errors import KSPDError
from .cut import Cut
from .model import PooledNet
from .names import Name, Tensors

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Encoder(nn.Module):
    """Computes the outputs that are asked for, from whichever tensors are given, and nothing else.

    So `encoder({"pixels": x}, ["descriptor"])` runs no neck, and `encoder({"descriptor": d}, ["logits"])` no backbone.

    Args:
        precision: Of the backbone: "fp32", "bf16" or "fp16". Everything after it is in fp32.
        cut: Of the model's backbone. It is needed to give or to take "front".

    Attributes:
        maps: The backbone's outputs, from which all else follows.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, model: PooledNet, precision: str = "fp32", cut: Cut | None = None) -> None:
        super().__init__()
        self.model, self.precision, self.cut = model, precision, cut
        self.maps: tuple[Name, ...] = model.backbone.outputs
        config = resolve_model_data_config(model)
        for name in ("mean", "std"):
            # A whole row of constants, because broadcasting over an axis of three does not vectorise.
            row = (255 * torch.tensor(config[name])).repeat(config["input_size"][2])
            self.register_buffer(name, row.to(next(model.parameters()).device), persistent=False)

    def forward(self, inputs: Mapping[Name, Tensor], outputs: Sequence[Name]) -> Tensors:
        known = dict(inputs)
        return {name: self._get(name, known) for name in outputs}

    def _get(self, name: Name, known: Tensors) -> Tensor:
        if name not in known:
            if name in self.maps:
                known.update(self._run_backbone(known))
            else:
                known[name] = self._compute(name, known)
        return known[name]

    def _compute(self, name: Name, known: Tensors) -> Tensor:
        model = self.model
        if name == "images":
            pixels = known["pixels"]
            rows = pixels.flatten(2).to(self.mean.dtype).sub_(self.mean).div_(self.std)
            return rows.view(pixels.shape).permute(0, 3, 1, 2)  # Channels-last in memory.
        if name == "front" and self.cut is not None:
            images = self._get("images", known)
            with self._autocast():
                return self.cut.front(images)
        if name == "descriptor":
            return model.describe({part: self._get(part, known).to(self.mean.dtype) for part in self.maps})
        if name == "orders" and model.horde is not None:
            return model.horde(self._get("last_map", known).to(self.mean.dtype))
        if name == "features":
            return model.neck(self._get("descriptor", known))
        if name == "embedding":
            orders = self._get("orders", known) if model.joins_orders else None
            return model.embedding_of(self._get("features", known), orders)
        if name == "logits":
            return model.classify(self._get("features", known))
        if name == "predicted":
            return self._get("logits", known).argmax(1)
        raise KSPDError(f"This model has no output {name!r}.")

    def _run_backbone(self, known: Tensors) -> Tensors:
        if self.cut is not None and "front" in known:
            layers, start = self.cut.rest, known["front"]
        else:
            layers, start = self.model.backbone, self._get("images", known)
        with self._autocast():
            return layers(start)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.mean.device.type, _HALF.get(self.precision), enabled=self.precision in _HALF)
