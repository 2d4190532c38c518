"""Defines the encoder, through which a model is trained, cached, exported and served."""

from collections.abc import Mapping, Sequence

import torch
from timm.data import resolve_model_data_config
from torch import Tensor, nn

from .._errors import KSPDError
from .cut import Cut
from .model import PooledNet
from .names import Name, Tensors

_HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Encoder(nn.Module):
    """Wraps a model as a module from named tensors to named tensors. `names.py` lists the names.

    It starts from whichever tensors it is given, and computes only what the requested outputs
    need. So `encoder({"pixels": x}, ["descriptor"])` does not run the neck, and
    `encoder({"descriptor": d}, ["logits"])` does not run the backbone.

    Args:
        precision: The backbone's precision: "fp32", "bf16" or "fp16". The head runs in fp32.
        cut: The model's backbone, cut in two. It is needed if "front" is an input or an output.

    Attributes:
        maps: The names of the backbone's outputs, from which the head computes everything else.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, model: PooledNet, precision: str = "fp32", cut: Cut | None = None) -> None:
        super().__init__()
        self.model = model
        self.precision = precision
        self.cut = cut
        self.maps: tuple[Name, ...] = model.backbone.outputs

        config = resolve_model_data_config(model)
        width = config["input_size"][2]
        device = next(model.parameters()).device
        for name in ("mean", "std"):
            # The three constants are repeated to fill a row of pixels, because broadcasting over
            # an axis of length three does not vectorise.
            row = (255 * torch.tensor(config[name])).repeat(width)
            self.register_buffer(name, row.to(device), persistent=False)

    def forward(self, inputs: Mapping[Name, Tensor], outputs: Sequence[Name]) -> Tensors:
        known = dict(inputs)
        return {name: self._get(name, known) for name in outputs}

    def _get(self, name: Name, known: Tensors) -> Tensor:
        """Return the tensor `name`. If `known` lacks it, compute it first and add it there."""
        if name not in known:
            if name in self.maps:
                known.update(self._run_backbone(known))
            else:
                known[name] = self._compute(name, known)
        return known[name]

    def _compute(self, name: Name, known: Tensors) -> Tensor:
        model = self.model
        head_dtype = self.mean.dtype
        if name == "images":
            pixels = known["pixels"]
            rows = pixels.flatten(2).to(head_dtype).sub_(self.mean).div_(self.std)
            return rows.view(pixels.shape).permute(0, 3, 1, 2)  # It stays channels-last in memory.
        if name == "front" and self.cut is not None:
            images = self._get("images", known)
            with self._autocast():
                return self.cut.front(images)
        if name == "descriptor":
            maps = {output: self._get(output, known).to(head_dtype) for output in self.maps}
            return model.describe(maps)
        if name == "orders" and model.horde is not None:
            return model.horde(self._get("last_map", known).to(head_dtype))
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
            with self._autocast():
                return self.cut.rest(known["front"])
        images = self._get("images", known)
        with self._autocast():
            return self.model.backbone(images)

    def _autocast(self) -> torch.autocast:
        dtype = _HALF_DTYPES.get(self.precision)
        return torch.autocast(self.mean.device.type, dtype, enabled=dtype is not None)
