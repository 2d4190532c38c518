"""The one model class: backbone, pool, neck, classifier."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import KSPDError, require_count
from .._pooling import BASELINES, Pool, create_pool, unit
from .backbone import Backbone
from .focus import on_grid_of, saliency, strength
from .head import HORDE_OPTIONS, Head, later_settings, resolve_head
from .horde import HORDE
from .names import MAPS, Tensors
from .neck import Neck, keep_inputs, require_room

FORMAT_VERSION = 2
_NEW_IN_VERSION_2 = ("layers", "join", "weighed")
_LAST_GROUP = (99999,)  # To timm's `group_parameters`, this joins the group before it.


class Classifier(nn.Linear):
    """A linear layer for inputs of about unit length, scaled so that one learning rate suits any width."""

    def __init__(self, in_features: int, out_features: int) -> None:
        require_room("classifier", in_features, out_features, "Lower embed_dim, or set the softmax weight to 0.")
        super().__init__(in_features, out_features)

    @property
    def scale(self) -> float:
        return min(16.0, 16 * (512 / self.in_features) ** 0.5)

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
        self._build_head(head)
        self.reset_classifier(num_classes)
        self.register_load_state_dict_pre_hook(_take_tuned_weights)

    def _build_head(self, head: Head) -> None:
        backbone = self.backbone
        if head.pool == "cls" and not backbone.token_size:
            raise KSPDError(
                f"The pool cls is a backbone's class token or attention pool, and this {backbone.architecture} has "
                "neither. Use avg, or a transformer such as vit_small_patch14_dinov2."
            )
        *earlier, last = [backbone.token_size] if head.pool == "cls" else backbone.channels
        self.head = head
        self.earlier_pool = create_pool(head.pool, earlier[0], **head.pool_options) if earlier else None
        self.global_pool = create_pool(head.pool, last, **head.pool_options)
        sizes = [pool.out_features for pool in self.pools]
        token_size = backbone.token_size if head.join else 0
        self.neck = Neck(sizes, head.norm, head.embed_dim, head.sketch_dim, token_size, head.weighed)
        self.horde = None if head.horde is None else HORDE(backbone.channels[-1], head.embed_dim or 512, **head.horde)
        for weight in self.idle_weights:  # DDP would wait for their gradients.
            weight.requires_grad_(False)
        self.to(next(backbone.parameters()).device)

    @property
    def num_features(self) -> int:
        return sum(self.backbone.widths)

    @property
    def head_hidden_size(self) -> int:
        return self.neck.out_features

    @property
    def idle_weights(self) -> list[nn.Parameter]:
        """Those of the backbone that no gradient reaches: the token's, where only its attention is used."""
        names = [] if self.head.pools_token else self.backbone.token_weights
        return [self.backbone.net.get_parameter(name) for name in names]

    @property
    def pools(self) -> list[Pool]:
        """One for each map that `focused` gives."""
        return [pool for pool in (self.earlier_pool, self.global_pool) if pool is not None]

    @property
    def joins_orders(self) -> bool:
        """Whether HORDE's embeddings are part of the model's."""
        return self.horde is not None and self.horde.joined

    @property
    def embedding_size(self) -> int:
        return self.neck.out_features + (self.horde.out_features if self.horde and self.joins_orders else 0)

    @property
    def classes(self) -> list[str] | None:
        """The names of the classifier's outputs, where they are known."""
        return self.pretrained_cfg.get("label_names") if self.num_classes else None

    def arguments(self) -> dict[str, Any]:
        """What `timm.create_model("kspd_net", ...)` needs to build this model again."""
        head = asdict(self.head)
        if head["horde"] is not None:
            head["horde"] = HORDE_OPTIONS | head["horde"]
        version = FORMAT_VERSION
        if not later_settings(self.head):  # Then every release can open it.
            version, head = 1, {name: value for name, value in head.items() if name not in _NEW_IN_VERSION_2}
        backbone = {"backbone": self.backbone.architecture, "backbone_args": self.backbone.args}
        return {"format_version": version, **backbone, **head}

    def focused(self, found: Tensors) -> list[Tensor]:
        """From the backbone's outputs, a map for each pool.

        An early stage answers to a fence or to gravel as strongly as to the object. The last one knows which is which.
        In a transformer no layer does, but the token's attention lies on the object.
        """
        if self.head.pool == "cls":
            return [found["token"][:, :, None, None]]
        maps = [found[name] for name in MAPS if name in self.backbone.outputs]
        if self.head.focus == "attention":
            return [m * on_grid_of(m, saliency(found)) for m in maps]
        if len(maps) == 1 or not self.head.focus:
            return maps
        earlier, last = maps
        return [earlier * on_grid_of(earlier, strength(last)), last]

    def describe(self, found: Tensors) -> Tensor:
        """The backbone's outputs to the whole descriptor, before the neck."""
        parts = [pool(m) for pool, m in zip(self.pools, self.focused(found), strict=True)]
        if self.head.join:
            parts.append(found["token"].to(parts[0].dtype))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def classify(self, features: Tensor) -> Tensor:
        """The neck's output to logits."""
        return self.classifier(nn.functional.dropout(features, self.drop_rate, self.training))

    def embedding_of(self, features: Tensor, orders: Tensor | None) -> Tensor:
        """The neck's output, and HORDE's where that is joined, at unit length."""
        embedding = unit(features)
        return embedding if orders is None else unit(torch.cat([embedding, orders.flatten(1)], 1))

    def from_maps(self, found: Tensors) -> tuple[Tensor, Tensor]:
        """The backbone's outputs to (logits, embedding). With no classes, both are the embedding."""
        features = self.neck(self.describe(found))
        orders = self.horde(found["last_map"]) if self.horde and self.joins_orders else None
        embedding = self.embedding_of(features, orders)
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
        found = self.backbone.split(x)
        return self.neck(self.describe(found)) if pre_logits else self.from_maps(found)[0]

    def get_classifier(self) -> nn.Module:
        return self.classifier

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """A new classifier, and with `global_pool` a new pool and neck; "" leaves the map unpooled."""
        require_count("num_classes", num_classes, 0)
        if global_pool is not None:
            self.unpooled = not global_pool
        if global_pool and global_pool != self.head.pool:
            options = resolve_head({"head": "paper", "pool": global_pool}).pool_options
            join = self.head.join and global_pool not in BASELINES
            self._build_head(replace(self.head, pool=global_pool, pool_options=options, join=join))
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


def _take_tuned_weights(model: PooledNet, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before `load_state_dict`: weights of a whole tuned head turn a joined head into the tuned one, in place.

    Release 0.1.0's `swap_pool` gave the tuned head, and users have stored its `state_dict`.
    """
    of_neck = [key.removeprefix(f"{prefix}neck.") for key in state if key.startswith(f"{prefix}neck.")]
    if model.neck.shares is None or not of_neck or "shares" in of_neck:
        return
    model.head = replace(model.head, focus=bool(model.head.focus), layers=None, join=False, weighed=False)
    if model.backbone.token_size:
        model.backbone.drop_token()
    model.neck.simplify()
    if isinstance(model.classifier, Classifier):
        keep_inputs(model.classifier, model.neck.out_features)
    model._model_args = model.arguments()  # type: ignore[assignment]
