"""The one model class: backbone, pool, neck, classifier."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import require_count
from .._pooling import Pool, create_pool, unit
from .backbone import Backbone
from .head import HORDE_OPTIONS, Head, resolve_head
from .horde import HORDE
from .neck import Neck, require_room

FORMAT_VERSION = 1
_LAST_GROUP = (99999,)  # To timm's `group_parameters`, this joins the group before it.


class Classifier(nn.Linear):
    """A linear layer for inputs of about unit length, scaled so that one learning rate suits any width."""

    def __init__(self, in_features: int, out_features: int) -> None:
        require_room("classifier", in_features, out_features, "Lower embed_dim, or set the softmax weight to 0.")
        super().__init__(in_features, out_features)
        self.scale = min(16.0, 16 * (512 / in_features) ** 0.5)

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.to(self.weight.dtype) * self.scale)

    def set_linear(self, weight: Tensor, bias: Tensor) -> None:
        """From now on, the logits are `input @ weight.T + bias`."""
        self.load_state_dict({"weight": weight / self.scale, "bias": bias})


class PooledNet(nn.Module):
    """A timm model whose feature maps go through one of the registry's pools."""

    pretrained_cfg: dict[str, Any]
    default_cfg: dict[str, Any]

    def __init__(self, backbone: Backbone, head: Head, num_classes: int, drop_rate: float = 0.0) -> None:
        super().__init__()
        self.backbone, self.drop_rate, self.unpooled = backbone, drop_rate, False
        self.in_chans = backbone.input_size[0]
        self.num_features = sum(backbone.channels)
        self._build_head(head)
        self.reset_classifier(num_classes)

    def _build_head(self, head: Head) -> None:
        *earlier, last = self.backbone.channels
        self.head = head
        self.earlier_pool = create_pool(head.pool, earlier[0], **head.pool_options) if earlier else None
        self.global_pool = create_pool(head.pool, last, **head.pool_options)
        self.neck = Neck([pool.out_features for pool in self.pools], head.norm, head.embed_dim, head.sketch_dim)
        self.horde = None if head.horde is None else HORDE(last, head.embed_dim or 512, **head.horde)
        self.head_hidden_size = self.neck.out_features
        self.to(next(self.backbone.parameters()).device)

    @property
    def pools(self) -> list[Pool]:
        """One for each map of the backbone."""
        return [pool for pool in (self.earlier_pool, self.global_pool) if pool is not None]

    @property
    def joins_orders(self) -> bool:
        """Whether HORDE's embeddings are part of the model's."""
        return self.horde is not None and self.horde.joined

    @property
    def embedding_size(self) -> int:
        return self.neck.out_features + (self.horde.out_features if self.horde and self.horde.joined else 0)

    @property
    def classes(self) -> list[str] | None:
        """The names of the classifier's outputs, where they are known."""
        return self.pretrained_cfg.get("label_names") if self.num_classes else None

    def arguments(self) -> dict[str, Any]:
        """What `timm.create_model("kspd_net", ...)` needs to build this model again."""
        head = asdict(self.head)
        if head["horde"] is not None:
            head["horde"] = HORDE_OPTIONS | head["horde"]
        backbone = {"backbone": self.backbone.architecture, "backbone_args": self.backbone.args}
        return {"format_version": FORMAT_VERSION, **backbone, **head}

    def focused(self, maps: list[Tensor]) -> list[Tensor]:
        """The backbone's maps as the pools take them.

        An early stage answers to a fence or to gravel as strongly as to the object. The last one knows which is which.
        """
        if len(maps) == 1 or not self.head.focus:
            return maps
        earlier, last = maps
        strength = torch.linalg.vector_norm(last, dim=1, keepdim=True)
        strength = strength / strength.mean((2, 3), keepdim=True).clamp_min(torch.finfo(strength.dtype).tiny ** 0.5)
        return [earlier * nn.functional.interpolate(strength, earlier.shape[2:], mode="bilinear"), last]

    def describe(self, maps: list[Tensor]) -> Tensor:
        """The backbone's maps to the whole descriptor, before the neck."""
        parts = [pool(m) for pool, m in zip(self.pools, self.focused(maps), strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def classify(self, features: Tensor) -> Tensor:
        """The neck's output to logits."""
        return self.classifier(nn.functional.dropout(features, self.drop_rate, self.training))

    def embedding_of(self, features: Tensor, orders: Tensor | None) -> Tensor:
        """The neck's output, and HORDE's where that is joined, at unit length."""
        embedding = unit(features)
        return embedding if orders is None else unit(torch.cat([embedding, orders.flatten(1)], 1))

    def from_maps(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The backbone's maps to (logits, embedding). With no classes, both are the embedding."""
        features = self.neck(self.describe(maps))
        embedding = self.embedding_of(features, self.horde(maps[-1]) if self.horde and self.joins_orders else None)
        return self.classify(features) if self.num_classes else embedding, embedding

    def embed(self, x: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to embeddings of unit length."""
        return self.from_maps(self.backbone(x))[1]

    def forward(self, x: Tensor, return_embedding: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """Logits, or with no classes the embedding. `return_embedding` gives both from one pass."""
        if self.unpooled:
            return self.forward_features(x)
        outputs = self.from_maps(self.backbone(x))
        return outputs if return_embedding else outputs[0]

    # The rest is timm's contract.

    def forward_features(self, x: Tensor) -> Tensor:
        return self.backbone.join(self.backbone(x))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        if self.unpooled:
            return x
        maps = self.backbone.split(x)
        return self.neck(self.describe(maps)) if pre_logits else self.from_maps(maps)[0]

    def get_classifier(self) -> nn.Module:
        return self.classifier

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """A new classifier, and with `global_pool` a new pool and neck; "" leaves the map unpooled."""
        require_count("num_classes", num_classes, 0)
        if global_pool is not None:
            self.unpooled = not global_pool
        if global_pool and global_pool != self.head.pool:
            options = resolve_head({"head": "paper", "pool": global_pool}).pool_options
            self._build_head(replace(self.head, pool=global_pool, pool_options=options))
        self.num_classes = num_classes
        self.classifier = Classifier(self.head_hidden_size, num_classes) if num_classes else nn.Identity()
        self.classifier.to(next(self.backbone.parameters()))
        for module in (*self.pools, self.neck, self.classifier):
            module.train(self.training)
        getattr(self, "pretrained_cfg", {}).pop("label_names", None)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.backbone.checkpointing = enable

    def no_weight_decay(self) -> set[str]:
        names = {f"backbone.net.{name}" for name in getattr(self.backbone.net, "no_weight_decay", set)()}
        return names | {name for name, _ in self.named_parameters() if "_pool." in name}

    def group_matcher(self, coarse: bool = False) -> Any:
        inner = self.backbone.net.group_matcher(coarse)
        if callable(inner):
            return lambda name: inner(name[13:]) if name.startswith("backbone.net.") else _LAST_GROUP

        def prefixed(pattern: str) -> str:
            return rf"^backbone\.net\.(?:{pattern.replace('|^', '|').replace('(?:^', '(?:').removeprefix('^')})"

        return {
            group: prefixed(spec) if isinstance(spec, str) else [(prefixed(p), order) for p, order in spec]
            for group, spec in inner.items()
            if spec is not None
        }
