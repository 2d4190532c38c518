"""Wraps any module from normalised images to vectors as a model, so that it can be measured and indexed."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, resolve_data_config
from torch import Tensor, nn

from .._console import warn_once
from .._errors import KSPDError
from .backbone import Backbone
from .factory import WHOLE_PICTURE
from .head import resolve_head
from .model import PooledNet
from .names import Tensors

_USUAL = {"input_size": (3, 224, 224), "mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}


class _Opaque(Backbone):
    """The module's output is its token, and also a feature map of one position."""

    def __init__(self, net: nn.Module, input_size: tuple[int, int, int]) -> None:
        nn.Module.__init__(self)
        self.net, self._input_size = net, input_size
        self.anchor = nn.Parameter(torch.empty(0))  # It marks the device, since the module may have no weights.
        self.architecture, self.args, self.indices, self.early_and_middle = type(net).__name__, {}, [], []
        self.outputs, self.checkpointing, self.values_per_pixel = ("last_map", "token"), False, 1.0
        try:
            with torch.no_grad():
                vectors = net(torch.zeros(2, *input_size))
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            raise KSPDError(
                f"The {self.architecture} fails on a batch of images of the shape {(2, *input_size)} ({error}). "
                "Give it a `pretrained_cfg` with its `input_size`, or wrap it in a module that takes such a batch."
            ) from error
        if not isinstance(vectors, Tensor) or vectors.ndim < 2 or vectors.shape[1] * 2 != vectors.numel():
            found = tuple(vectors.shape) if isinstance(vectors, Tensor) else f"a {type(vectors).__name__}"
            raise KSPDError(
                f"A model must return one vector for each image, and for two the {self.architecture} returns {found}. "
                "Wrap it in a module that does."
            )
        self.token_size = vectors.shape[1]
        self.channels = [self.token_size]

    @property
    def input_size(self) -> tuple[int, int, int]:
        return self._input_size

    def forward(self, x: Tensor) -> Tensors:
        vectors = self.net(x.contiguous()).flatten(1)
        return {"last_map": vectors[:, :, None, None], "token": vectors}


class OwnModel(PooledNet):
    """A user's module, on the CPU in evaluation mode. Its code cannot be stored, so an index keeps no copy of it.

    Args:
        inputs: Keys of the preprocessing, which replace those of the first `pretrained_cfg` among its modules.
    """

    memory_format = torch.preserve_format  # Its code may call `view`, which channels-last would break.

    def __init__(self, net: nn.Module, inputs: Mapping[str, Any]) -> None:
        stated: Any = next(filter(None, (getattr(module, "pretrained_cfg", None) for module in net.modules())), {})
        config = resolve_data_config(pretrained_cfg=_USUAL | WHOLE_PICTURE | dict(stated) | dict(inputs))
        head = resolve_head({"head": "tuned", "pool": "cls", "norm": "none", "embed_dim": 0})
        super().__init__(_Opaque(net, config["input_size"]), head, 0)
        self.pretrained_cfg = self.default_cfg = config
        self.eval()
        if getattr(net, "num_classes", 0) == stated.get("num_classes") == self.embedding_size == 1000:
            warn_once("This timm model returns ImageNet's class scores. For its features, use num_classes=0.")
        elif any(isinstance(each, PooledNet) and each.num_classes == self.embedding_size for each in net.modules()):
            warn_once("This module seems to return a kspd model's class scores. For its embeddings, call `embed`.")

    @property
    def code_digest(self) -> str:
        """A hash of its modules' kinds and settings, which its weights do not show."""
        modules = (f"{type(module).__name__}({module.extra_repr()})" for module in self.backbone.net.modules())
        return hashlib.sha256(" ".join(text for text in modules if " at 0x" not in text).encode()).hexdigest()

    @torch.no_grad()
    def probe(self) -> Tensor:
        """Return its output for a fixed image. That shows what no hash can, such as frozen weights."""
        shape = self.backbone.input_size
        image = torch.arange(math.prod(shape), dtype=torch.float64).square().sin().view(1, *shape)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            found = self.backbone(image.to(next(self.parameters()).device, torch.float32))
        return found["token"][0].float().nan_to_num().cpu()
