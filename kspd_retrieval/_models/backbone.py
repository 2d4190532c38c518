"""Wraps a timm model so that it returns one or two feature maps, and optionally its token."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self, cast

import torch
from timm.models import get_model_args
from torch import Tensor, nn

from .._errors import KSPDError
from .names import MAPS, Name, Origin, Tensors
from .recomputing import in_checkpointed_parts, mixes_images, recomputing_blocks
from .token import (
    KeepLastAttention,
    attention_over,
    has_token,
    pools_by_attention,
    token_pooling,
    use_fused_attention,
)


def default_layers(net: Any, stages: int, token: bool) -> list[int]:
    """Return the layers to pool when the user names none, as indices into `net.feature_info`.

    The last stage is always pooled. With `stages=2`, so is the latest stage with a finer grid.
    All blocks of a plain transformer share one grid. Its earlier layer is two thirds of the way
    through the network, or eleven twelfths if the token is used.
    """
    info = list(net.feature_info)
    last = len(info) - 1
    last_module = dict(net.named_modules()).get(info[last]["module"])
    if isinstance(last_module, nn.MaxPool2d):
        # timm lists VGG's final max-pool as a stage. The paper stops before it, at conv5_3.
        last -= 1

    finer = [i for i in range(last) if info[i]["reduction"] < info[last]["reduction"]]
    if finer:
        earlier = finer[-1]
    elif token:
        earlier = last - max(1, len(info) // 12)
    else:
        earlier = (2 * last) // 3

    if stages == 2 and 0 <= earlier < last:
        return [earlier, last]
    return [last]


def _early_and_middle(net: Any) -> list[int]:
    """Return an early layer, which still has colour and print, and a middle one. A network may lack either.

    In a pyramid they are the two stages before the last. In a plain transformer they end the first half and the first
    three quarters of the blocks.
    """
    info = list(net.feature_info)
    (last,) = default_layers(net, 1, token=False)
    finer = {each["reduction"]: i for i, each in enumerate(info) if each["reduction"] < info[last]["reduction"]}
    return sorted(finer.values())[-2:] or sorted({len(info) // 2 - 1, 3 * len(info) // 4 - 1} & set(range(last)))


def _chosen_layers(net: Any, layers: Sequence[int]) -> list[int]:
    """Check the layers that the user named, and return them as sorted, non-negative indices."""
    name = net.pretrained_cfg["architecture"]
    if not hasattr(net, "forward_intermediates"):
        raise KSPDError(f"{name} returns only its last feature map. Leave out layers, or choose another backbone.")
    count = len(list(net.feature_info))
    chosen = sorted({layer % count for layer in layers if -count <= layer < count})
    if len(chosen) < len(layers):
        raise KSPDError(
            f"layers is {list(layers)}, but {name} has the layers 0 to {count - 1}. "
            "Choose among those, and name each once."
        )
    return chosen


class Backbone(nn.Module):
    """Runs a timm model on images (B, 3, H, W), and returns the tensors that the head needs.

    These are one or two feature maps and, if asked for, the token and its attention. `names.py`
    lists their shapes.

    Args:
        net: A model from `timm.create_model`. It is changed in place: its classifier and the
            layers that no output needs are removed.
        stages: How many feature maps to return, 1 or 2.
        layers: The layers whose maps to return, as indices into `net.feature_info`. If they are
            given, `stages` is ignored.
        token: Whether to also return the backbone's own embedding, if it has one.
        projected: Whether the token passes through timm's classifier, as CLIP's does through its projection.

    Attributes:
        architecture, args: What `timm.create_model` needs to build `net` again.
        indices: The layers whose maps are returned. The list is empty if `net` can return only
            its final map.
        early_and_middle: The other layers that a fit may choose.
        outputs: The names of the tensors that `forward` returns.
        channels: The number of channels in each feature map.
        values_per_pixel: The number of values in the feature maps, for each pixel of an image.
        token_size: The number of values in the token, or 0 if there is no token.
        ratio: The height of the earlier map divided by the height of the last one.
        token_weights: The names in `net` of the weights that only the token depends on.
    """

    def __init__(
        self, net: Any, stages: int, layers: Sequence[int] | None = None, token: bool = False, projected: bool = False
    ) -> None:
        super().__init__()
        is_from_timm = "architecture" in getattr(net, "pretrained_cfg", {})
        if not is_from_timm or not hasattr(net, "forward_features"):
            raise KSPDError(f"A backbone must be a whole model from timm.create_model, not a {type(net).__name__}.")
        self.architecture: str = net.pretrained_cfg["architecture"]
        self.args = {key: value for key, value in get_model_args(net).items() if key != "num_classes"}
        self.net = net
        self.checkpointing = False
        self.ratio = 1
        self._projected = projected
        self._norm = not self.architecture.startswith("hiera_")  # Hiera has no norm for its maps, and refuses one.

        has_intermediates = hasattr(net, "forward_intermediates")
        token = token and has_token(net) and has_intermediates
        self.indices: list[int] = []
        self.early_and_middle = _early_and_middle(net) if has_intermediates else []  # Before any layer is cut off.
        if layers is not None:
            self.indices = _chosen_layers(net, layers)
        elif has_intermediates:
            self.indices = default_layers(net, stages, token)
        map_count = max(1, len(self.indices))
        self.outputs: tuple[Name, ...] = MAPS[-map_count:]

        if token:
            self._keep_head()
        else:
            self._prune_head()
        self._probe()

    def _keep_head(self) -> None:
        """Keep the part of timm's head that computes the token, and remove its classifier."""
        pooling = token_pooling(self.net)
        if pooling is not None:
            self.args["global_pool"] = pooling
        self.outputs += ("token",)
        if pools_by_attention(pooling):
            self.outputs += ("attention",)
        if self._projected:
            self.args["num_classes"] = self.net.num_classes
        else:
            self.net.reset_classifier(0, pooling)
        use_fused_attention(self.net)

    def _prune_head(self) -> None:
        """Remove timm's head, and the layers after the last one that is pooled."""
        self.args.pop("global_pool", None)
        if self.indices:
            self.net.prune_intermediate_layers(self.indices, prune_head=True)
        else:
            self.net.reset_classifier(0)

    def drop_token(self, keep_layers: bool = False) -> None:
        """Change this backbone, in place, into the one that `token=False` would have created.

        Args:
            keep_layers: Whether to keep the current layers. Otherwise the backbone changes to
                the layers that are the default without a token.
        """
        if not keep_layers:
            self.indices = default_layers(self.net, len(self.indices), token=False)
        self.outputs = MAPS[-len(self.indices) :]
        self._prune_head()
        self._probe()

    @property
    def input_size(self) -> tuple[int, int, int]:
        """The (channels, height, width) of the images that `net` was created for."""
        channels, height, width = self.net.pretrained_cfg.get("input_size", (3, 224, 224))
        size = self.args.get("img_size", (height, width))
        height, width = (size, size) if isinstance(size, int) else size
        return self.args.get("in_chans", channels), height, width

    @property
    def last_stage(self) -> int:
        """The index of the last stage that runs."""
        if self.token_size:  # The token needs the whole network.
            return len(list(self.net.feature_info)) - 1
        return self.indices[-1]

    @property
    def guide(self) -> int:
        """Which of its maps should guide a learned focus: 0 or -1.

        An early layer knows too little of objects, and the last one has too coarse a grid.
        """
        middle = self.early_and_middle[-1:]
        return 0 if len(self.indices) == 2 and middle and self.indices[0] >= middle[0] else -1

    @property
    def origins(self) -> dict[Name, Origin]:
        """Where each output comes from: a layer's number, or the name of an output that has none."""
        layers = dict(zip(self.outputs, self.indices, strict=False))
        return {name: layers.get(name, name) for name in self.outputs}

    def with_layers(self, layers: Sequence[int]) -> Self:
        """Return a view of this backbone that gives the maps of any number of layers. It can only be run."""
        view = copy.copy(self)
        view.indices = sorted(layers)
        view.outputs = (*(cast(Name, f"map {layer}") for layer in view.indices), *self.outputs[len(self.indices) :])
        return view

    def _probe(self) -> None:
        """Run a blank image through the network, to measure its outputs and find unused weights.

        timm's pruning can leave modules that no output depends on. They are removed here, because
        DDP would wait for their gradients.
        """
        was_training = {module: module.training for module in self.modules()}
        parameters = dict(self.net.named_parameters())
        was_trainable = {name: parameter.requires_grad for name, parameter in parameters.items()}
        # The autograd graph shows which weights are used, so every weight must take part in it.
        with torch.inference_mode(False), torch.enable_grad():
            self.eval().requires_grad_()
            blank_image = next(self.parameters()).new_zeros(1, *self.input_size)
            try:
                found = self._run(blank_image)
            except (RuntimeError, ValueError, AssertionError, TypeError, AttributeError) as error:
                size = " x ".join(map(str, self.input_size[1:]))
                raise KSPDError(
                    f"{self.architecture} cannot give its feature maps at {size} px ({str(error)[:200]}). "
                    "Use its own image size or a multiple of 32, or choose another backbone."
                ) from error
        maps = [found[name] for name in MAPS if name in found]
        if any(feature_map.ndim != 4 for feature_map in maps):
            raise KSPDError(f"{self.architecture} has no feature map to pool. Choose another backbone.")

        used = _parameters_behind(found.values())
        for name, parameter in parameters.items():
            parameter.requires_grad_(was_trainable[name])
            if parameter not in used:
                owner = name.rpartition(".")[0]
                if used.isdisjoint(self.net.get_submodule(owner).parameters()):
                    self.net.set_submodule(owner, nn.Identity())
        for module, training in was_training.items():
            module.training = training

        only_for_token = used - _parameters_behind(maps)
        self.outputs = tuple(found)
        self.channels = [feature_map.shape[1] for feature_map in maps]
        self.values_per_pixel = sum(x.numel() for x in maps) / blank_image[0, 0].numel()
        self.token_size = found["token"].shape[1] if "token" in found else 0
        self.token_weights = [name for name, weight in parameters.items() if weight in only_for_token]
        self.ratio = round(maps[0].shape[2] / maps[-1].shape[2])

    def _run(self, x: Tensor, net: Any = None) -> Tensors:
        """Compute the outputs with `net`, which defaults to the backbone's own network."""
        if net is None:
            net = self.net
        if not self.indices:
            return {"last_map": net.forward_features(x)}
        if "token" not in self.outputs:
            maps = net.forward_intermediates(
                x, indices=self.indices, norm=self._norm, stop_early=True, intermediates_only=True
            )
            return dict(zip(self.outputs, maps, strict=True))

        last_attention: dict[str, Any] = {}
        with KeepLastAttention(last_attention):
            final, maps = net.forward_intermediates(x, indices=self.indices, norm=self._norm)
            token = net.forward_head(final, pre_logits=not self._projected)
        found = dict(zip(self.outputs[: len(maps)], maps, strict=True))
        found["token"] = token
        if "attention" in self.outputs:
            attention = attention_over(maps[-1], last_attention)
            if attention is not None:
                found["attention"] = attention
        return found

    def forward(self, x: Tensor) -> Tensors:
        if not (self.checkpointing and torch.is_grad_enabled()):
            found = self._run(x)
        elif mixes_images(self.net):  # Its batch norms must see the whole batch.
            found = self._run(x, recomputing_blocks(self.net))
        else:
            found = in_checkpointed_parts(self._run, x)
        return self.aligned(found)

    def aligned(self, found: Tensors) -> Tensors:
        """Downsampling can drop an odd row or column. Drop it from the earlier map too, so that the grids line up."""
        if "earlier_map" in found:
            height, width = found["last_map"].shape[2:]
            found["earlier_map"] = found["earlier_map"][:, :, : height * self.ratio, : width * self.ratio]
        return found

    @property
    def widths(self) -> list[int]:
        """The number of channels in each output. The attention has one."""
        return [*self.channels, self.token_size, 1][: len(self.outputs)]

    def join(self, found: Tensors) -> Tensor:
        """Pack the outputs into one tensor, since timm's `forward_features` must return one.

        Returns:
            (B, sum(widths), H, W), on the grid of the first map. The other outputs are repeated
            to fill that grid.
        """
        first, *others = (found[name] for name in self.outputs)
        if not others:
            return first
        height, width = first.shape[2:]

        def fill_grid(x: Tensor) -> Tensor:
            if x.ndim == 2:  # The token has no grid.
                return x[:, :, None, None].expand(-1, -1, height, width)
            enlarged = x.repeat_interleave(self.ratio, 2).repeat_interleave(self.ratio, 3)
            return enlarged[:, :, :height, :width]

        return torch.cat([first, *map(fill_grid, others)], 1)

    def split(self, joined: Tensor) -> Tensors:
        """Unpack the result of `join` into the named outputs."""
        first, *enlarged = joined.split(self.widths, 1)
        others = [x[:, :, :: self.ratio, :: self.ratio] for x in enlarged]
        found = dict(zip(self.outputs, [first, *others], strict=True))
        if "token" in found:
            found["token"] = found["token"][:, :, 0, 0]
        return found


def _parameters_behind(outputs: Iterable[Tensor]) -> set[Tensor]:
    """Return the parameters that the outputs were computed from, by walking the autograd graph."""
    pending = [output.grad_fn for output in outputs]
    visited: set[Any] = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return {node.variable for node in visited if hasattr(node, "variable")}
