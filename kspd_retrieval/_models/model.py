"""Defines `PooledNet`, the one model class: a backbone, its pools, a neck and a classifier."""

from dataclasses import asdict, replace
from typing import Any

import torch
from timm.models._features import feature_take_indices
from torch import Tensor, nn

from .._errors import KSPDError, require_count
from .._pooling import BASELINES, Pool, create_pool, unit
from .backbone import Backbone
from .classifier import Classifier
from .focus import LearnedFocus, on_grid_of, saliency, strength
from .head import HORDE_OPTIONS, Head, resolve_head
from .horde import HORDE
from .layer_groups import BACKBONE_PREFIX, prefixed_matcher
from .names import MAPS, Tensors
from .neck import Neck

FORMAT_VERSION = 3


class PooledNet(nn.Module):
    """A timm backbone, followed by one pool for each feature map, a neck and a classifier.

    Create one with `swap_pool`, `load_model` or `timm.create_model("kspd_net", ...)`. It has the
    usual methods of a timm model, so it also works in timm's `train.py`.

    Args:
        backbone: Computes the feature maps.
        head: The settings of the pools and the neck.
        num_classes: The number of classes. With 0, the model has no classifier.
        drop_rate: The dropout rate before the classifier.
    """

    pretrained_cfg: dict[str, Any]
    default_cfg: dict[str, Any]
    held_out: bytes | None = None  # Its predictions for images that it did not learn from, which calibrate an index.
    memory_format = torch.channels_last  # The one in which a runner keeps it.
    hashed_crop: str | None = None  # What its fingerprint has in place of its `crop_mode`; see `factory.py`.

    def __init__(self, backbone: Backbone, head: Head, num_classes: int, drop_rate: float = 0.0) -> None:
        super().__init__()
        self.backbone = backbone
        self.drop_rate = drop_rate
        self.unpooled = False  # timm's `global_pool=""` sets this, to skip the head.
        self.in_chans = backbone.input_size[0]
        self._build_head(head)
        self.reset_classifier(num_classes)
        self.register_load_state_dict_pre_hook(_refuse_weights_without_shares)

    def _build_head(self, head: Head) -> None:
        backbone = self.backbone
        channels = backbone.channels
        if head.pool == "cls":
            if not backbone.token_size:
                raise KSPDError(
                    "The pool cls needs a class token or an attention pool, and this "
                    f"{backbone.architecture} has neither. "
                    "Use avg, or a transformer such as vit_small_patch14_dinov2."
                )
            channels = [backbone.token_size]

        self.head = head
        pools = [create_pool(head.pool, count, **head.pool_options) for count in channels]
        self.earlier_pool = pools[0] if len(pools) == 2 else None
        self.global_pool = pools[-1]
        self.focus = LearnedFocus(backbone.channels[head.guide]) if head.focus == "learned" else None

        sizes = [pool.out_features for pool in self.pools]
        token_size = backbone.token_size if head.join else 0
        self.neck = Neck(sizes, head.norm, head.embed_dim, head.sketch_dim, token_size, head.weighed)
        self.horde = None
        if head.horde is not None:
            self.horde = HORDE(backbone.channels[-1], head.embed_dim or 512, **head.horde)

        for weight in self.idle_weights:  # DDP would wait for their gradients.
            weight.requires_grad_(False)
        self.to(next(backbone.parameters()).device)

    @property
    def num_features(self) -> int:
        """The number of channels that `forward_features` returns."""
        return sum(self.backbone.widths)

    @property
    def head_hidden_size(self) -> int:
        """The number of values that the neck passes to the classifier."""
        return self.neck.out_features

    @property
    def idle_weights(self) -> list[nn.Parameter]:
        """The backbone's weights that get no gradient, because they feed only an unused token."""
        if self.head.pools_token:
            return []
        return [self.backbone.net.get_parameter(name) for name in self.backbone.token_weights]

    @property
    def pools(self) -> list[Pool]:
        """The pools, one for each map that `focused` returns."""
        return [pool for pool in (self.earlier_pool, self.global_pool) if pool is not None]

    @property
    def joins_orders(self) -> bool:
        """Whether HORDE's embeddings are appended to the model's own."""
        return self.horde is not None and self.horde.joined

    @property
    def embedding_size(self) -> int:
        """The number of values in an embedding."""
        if self.horde is not None and self.joins_orders:
            return self.neck.out_features + self.horde.out_features
        return self.neck.out_features

    @property
    def is_unfitted(self) -> bool:
        """Whether the neck has yet to see an image. All embeddings are then nearly alike."""
        return any(int(statistics.get_buffer("batches")) == 0 for statistics in self.neck.statistics)

    @property
    def classes(self) -> list[str] | None:
        """The names of the classifier's outputs, or None if they are not known."""
        return self.pretrained_cfg.get("label_names") if self.num_classes else None

    def arguments(self) -> dict[str, Any]:
        """Return the arguments that rebuild this model in `timm.create_model("kspd_net", ...)`."""
        head = asdict(self.head)
        if head["horde"] is not None:
            head["horde"] = HORDE_OPTIONS | head["horde"]
        backbone = {"backbone": self.backbone.architecture, "backbone_args": self.backbone.args}
        migrated = {"hashed_crop": self.hashed_crop} if self.hashed_crop else {}
        return {"format_version": FORMAT_VERSION, **backbone, **head, **migrated}

    def focused(self, found: Tensors) -> list[Tensor]:
        """From the backbone's outputs, return each pool's map, weighted towards the object.

        An early stage responds to a fence or to gravel as strongly as to the object, so it is
        weighted by the last stage, which tells them apart. In a transformer no layer tells them
        apart, but the token's attention lies on the object. Neither tells one object from its
        neighbours on a shelf, which a learned focus can.
        """
        if self.head.pool == "cls":
            return [found["token"][:, :, None, None]]
        maps = [found[name] for name in MAPS if name in self.backbone.outputs]
        if self.focus is not None or self.head.focus == "attention":
            weights = saliency(found) if self.focus is None else self.focus(maps[self.head.guide])
            return [feature_map * on_grid_of(feature_map, weights) for feature_map in maps]
        if len(maps) == 1 or not self.head.focus:
            return maps
        earlier, last = maps
        return [earlier * on_grid_of(earlier, strength(last)), last]

    def describe(self, found: Tensors) -> Tensor:
        """Pool the backbone's outputs into the descriptor that the neck takes, (B, size)."""
        maps = self.focused(found)
        parts = [pool(feature_map) for pool, feature_map in zip(self.pools, maps, strict=True)]
        if self.head.join:
            parts.append(found["token"].to(parts[0].dtype))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def classify(self, features: Tensor) -> Tensor:
        """Map the neck's output (B, head_hidden_size) to logits (B, num_classes)."""
        return self.classifier(nn.functional.dropout(features, self.drop_rate, self.training))

    def embedding_of(self, features: Tensor, orders: Tensor | None) -> Tensor:
        """Join the neck's output and any of HORDE's `orders` into embeddings of unit length."""
        embedding = unit(features)
        if orders is None:
            return embedding
        return unit(torch.cat([embedding, orders.flatten(1)], 1))

    def from_maps(self, found: Tensors) -> tuple[Tensor, Tensor]:
        """Map the backbone's outputs to (logits, embedding).

        A model with no classes returns the embedding twice.
        """
        features = self.neck(self.describe(found))
        orders = None
        if self.horde is not None and self.joins_orders:
            orders = self.horde(found["last_map"])
        embedding = self.embedding_of(features, orders)
        if not self.num_classes:
            return embedding, embedding
        return self.classify(features), embedding

    def embed(self, x: Tensor) -> Tensor:
        """Compute the embeddings of a batch of images.

        Args:
            x: Normalised images, (B, 3, H, W).

        Returns:
            Embeddings of unit length, (B, embedding_size).
        """
        _, embedding = self.from_maps(self.backbone(x))
        return embedding

    def forward(self, x: Tensor, return_embedding: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """Classify a batch of images.

        Args:
            x: Normalised images, (B, 3, H, W).
            return_embedding: Whether to also return the embeddings, from the same pass.

        Returns:
            The logits (B, num_classes), or with `return_embedding` the pair (logits, embedding).
            A model with no classes returns the embedding in place of the logits. A model with
            `global_pool=""` returns only the result of `forward_features`.
        """
        if self.unpooled:
            return self.forward_features(x)
        logits, embedding = self.from_maps(self.backbone(x))
        if return_embedding:
            return logits, embedding
        return logits

    # The remaining methods are those that timm expects of every model.

    def forward_features(self, x: Tensor) -> Tensor:
        """Run only the backbone.

        Args:
            x: Normalised images, (B, 3, H, W).

        Returns:
            A feature map, (B, num_features, h, w). If the head uses two stages or the token,
            they are stacked along the channels, on the grid of the earlier stage.
        """
        return self.backbone.join(self.backbone(x))

    @property
    def feature_info(self) -> list[dict[str, Any]]:
        """timm's description of each of the backbone's stages, other than those that were cut off."""
        stages = list(self.backbone.net.feature_info)[: self.backbone.last_stage + 1 if self.backbone.indices else 0]
        return [stage | {"module": BACKBONE_PREFIX + stage["module"]} for stage in stages]

    def forward_intermediates(
        self, x: Tensor, indices: int | list[int] | None = None, intermediates_only: bool = False, **options: Any
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Return the feature maps of the backbone's stages, as any timm model does.

        Args:
            x: Normalised images, (B, 3, H, W).
            indices: Positions in `feature_info`, or a number n for the last n. The default is all.
            intermediates_only: Whether to leave out the result of `forward_features`, which takes a pass of its own.
            options: `norm`, `output_fmt` and the backbone's other options.

        Returns:
            The result of `forward_features` and the list of maps, or that list alone.
        """
        if not self.feature_info:
            raise KSPDError(f"{self.backbone.architecture} returns only its last map. Use forward_features.")
        taken, _ = feature_take_indices(len(self.feature_info), indices)
        options |= {"indices": taken, "stop_early": True, "intermediates_only": True}
        maps = self.backbone.net.forward_intermediates(x, **options)
        return maps if intermediates_only else (self.forward_features(x), maps)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Run only the head.

        Args:
            x: The result of `forward_features`.
            pre_logits: Whether to stop before the classifier.

        Returns:
            What `forward` returns, or with `pre_logits` the neck's output, (B, head_hidden_size).
            A model with `global_pool=""` returns `x` unchanged.
        """
        if self.unpooled:
            return x
        found = self.backbone.split(x)
        if pre_logits:
            return self.neck(self.describe(found))
        logits, _ = self.from_maps(found)
        return logits

    def get_classifier(self) -> nn.Module:
        """Get the model's last layer.

        Returns:
            The linear classifier, or `nn.Identity` if the model has no classes.
        """
        return self.classifier

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Replace the classifier with an untrained one, and forget the names of the classes.

        Args:
            num_classes: The new number of classes. 0 removes the classifier.
            global_pool: The name of another pool replaces the pools and the neck too, with
                untrained ones. "" makes the model skip its head, and return the feature map.
                None leaves the pools as they are.
        """
        require_count("num_classes", num_classes, 0)
        if global_pool is not None:
            self.unpooled = not global_pool
        if global_pool and global_pool != self.head.pool:
            variant = "paper" if self.head.norm == "batch" else "tuned"
            options = resolve_head({"head": variant, "pool": global_pool}).pool_options
            if {global_pool, self.head.pool} == {"kspd", "cov"}:
                options["reduce_to"] = self.head.pool_options["reduce_to"]
            join = self.head.join and global_pool not in BASELINES
            head = replace(self.head, pool=global_pool, pool_options=options, join=join)
            if self.backbone.token_size and not head.needs_token:
                self.backbone.drop_token(keep_layers=True)  # As when the saved model is built again.
            self._build_head(head)

        self.num_classes = num_classes
        if num_classes:
            self.classifier: nn.Module = Classifier(self.head_hidden_size, num_classes)
        else:
            self.classifier = nn.Identity()
        self.classifier.to(next(self.backbone.parameters()))
        for module in (*self.pools, self.neck, self.classifier):
            module.train(self.training)
        getattr(self, "pretrained_cfg", {}).pop("label_names", None)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Save memory in training, by recomputing the backbone's activations in the backward pass.

        Args:
            enable: Whether to turn gradient checkpointing on or off.
        """
        self.backbone.checkpointing = enable

    def no_weight_decay(self) -> set[str]:
        """List the parameters that an optimizer should not decay.

        Returns:
            The names of all the pools' parameters, and of those that the backbone itself exempts.
        """
        names = {name for name, _ in self.named_parameters() if "_pool." in name}
        if hasattr(self.backbone.net, "no_weight_decay"):
            names.update(BACKBONE_PREFIX + name for name in self.backbone.net.no_weight_decay())
        return names

    def group_matcher(self, coarse: bool = False) -> Any:
        """Group the parameters by layer, for timm's layer-wise decay of the learning rate.

        Args:
            coarse: Whether to group by stage and not by block, if the backbone has both.

        Returns:
            The backbone's own matcher, adapted to the names that its parameters have here.
        """
        return prefixed_matcher(self.backbone.net.group_matcher(coarse))


def _refuse_weights_without_shares(model: PooledNet, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Raise if a "joined" head is given the whole of a "tuned" one, before any weight is copied.

    torch would name only the missing keys. With `strict=False` it would mix the two heads.
    """
    if model.neck.shares is None or f"{prefix}neck.shares" in state:
        return
    only_joined = ("neck.shares", f"neck.statistics.{model.neck.stages}.")  # The last are the token's.
    head = [name for name in model.state_dict() if name.startswith(("earlier_pool.", "global_pool.", "neck."))]
    in_both = [prefix + name for name in head if not name.startswith(only_joined)]
    if in_both and all(name in state for name in in_both):
        raise KSPDError(
            'This model has the head "joined", and these weights are of another head: they lack neck.shares. '
            'Create the model with the head that they were saved from, as in swap_pool(model, head="tuned").'
        )
