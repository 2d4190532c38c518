"""Any timm model, cut down to the feature maps of one or two of its layers, and perhaps its own embedding."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from timm.models import get_model_args
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._errors import KSPDError
from .names import MAPS, Name, Tensors
from .recomputing import mixes_images, recomputing_blocks
from .token import KeepLastAttention, attention_over, has_token, pools_by_attention, token_pooling, use_fused_attention

_CHECKPOINTED_PARTS = 4


def default_layers(net: Any, stages: int, token: bool) -> list[int]:
    """The last stage, and before it the last one with a finer grid.

    A plain transformer has one grid. There the earlier layer is two thirds up, or beside a token eleven twelfths.
    """
    info = list(net.feature_info)
    last = len(info) - 1
    if isinstance(dict(net.named_modules()).get(info[last]["module"]), nn.MaxPool2d):
        last -= 1  # VGG lists its final max-pool as a stage. The paper stops before it, at conv5_3.
    if finer := [i for i in range(last) if info[i]["reduction"] < info[last]["reduction"]]:
        earlier = finer[-1]
    elif token:
        earlier = last - max(1, len(info) // 12)
    else:
        earlier = (2 * last) // 3
    return [earlier, last] if stages == 2 and 0 <= earlier < last else [last]


def _chosen_layers(net: Any, layers: Sequence[int]) -> list[int]:
    name = net.pretrained_cfg["architecture"]
    if not hasattr(net, "forward_intermediates"):
        raise KSPDError(f"{name} gives only its last map. Leave out layers, or choose another backbone.")
    count = len(list(net.feature_info))
    chosen = sorted({layer % count for layer in layers if -count <= layer < count})
    if len(chosen) < len(layers):
        raise KSPDError(f"layers is {list(layers)}, but {name} has the layers 0 to {count - 1}. Name each once.")
    return chosen


def in_checkpointed_parts(function: Callable[[Tensor], Tensors], x: Tensor) -> Tensors:
    """Gradient checkpointing by parts of the batch, which works for every architecture, also one without blocks."""
    parts = [checkpoint(function, part, use_reentrant=False) for part in x.chunk(_CHECKPOINTED_PARTS)]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class Backbone(nn.Module):
    """Images to the tensors `outputs`: one or two maps, and perhaps "token" and "attention". It takes `net` apart.

    Args:
        layers: Of `net.feature_info`. They take the place of the default ones for `stages`.
        token: Give the backbone's own embedding too, if it has one.

    Attributes:
        architecture, args: What `timm.create_model` needs to build `net` again.
        channels: Of each map.
        token_size: 0 if there is no token.
        ratio: How many times as fine the earlier map's grid is.
        token_weights: The names in `net` of the weights that serve the token alone.
    """

    def __init__(self, net: Any, stages: int, layers: Sequence[int] | None = None, token: bool = False) -> None:
        super().__init__()
        if "architecture" not in getattr(net, "pretrained_cfg", {}) or not hasattr(net, "forward_features"):
            raise KSPDError(f"A backbone is a whole model from timm.create_model, not a {type(net).__name__}.")
        self.architecture: str = net.pretrained_cfg["architecture"]
        self.args = {key: value for key, value in get_model_args(net).items() if key != "num_classes"}
        self.net, self.checkpointing, self.ratio = net, False, 1
        self.indices: list[int] = []
        token = token and has_token(net) and hasattr(net, "forward_intermediates")
        if layers is not None:
            self.indices = _chosen_layers(net, layers)
        elif hasattr(net, "forward_intermediates"):
            self.indices = default_layers(net, stages, token)
        self.outputs: tuple[Name, ...] = MAPS[-(len(self.indices) or 1) :]
        if token:
            self._keep_head()
        else:
            self._prune_head()
        self._probe()

    def _keep_head(self) -> None:
        if (pooling := token_pooling(self.net)) is not None:
            self.args["global_pool"] = pooling
        self.outputs += ("token", "attention") if pools_by_attention(pooling) else ("token",)
        self.net.reset_classifier(0, pooling)
        use_fused_attention(self.net)

    def _prune_head(self) -> None:
        self.args.pop("global_pool", None)
        if self.indices:
            self.net.prune_intermediate_layers(self.indices, prune_head=True)
        else:
            self.net.reset_classifier(0)

    def drop_token(self, keep_layers: bool = False) -> None:
        """Become the backbone that the same `net` gives with no token, by default at that one's own layers."""
        if not keep_layers:
            self.indices = default_layers(self.net, len(self.indices), token=False)
        self.outputs = MAPS[-len(self.indices) :]
        self._prune_head()
        self._probe()

    @property
    def input_size(self) -> tuple[int, int, int]:
        channels, height, width = self.net.pretrained_cfg.get("input_size", (3, 224, 224))
        size = self.args.get("img_size", (height, width))
        height, width = (size, size) if isinstance(size, int) else size
        return self.args.get("in_chans", channels), height, width

    @property
    def last_stage(self) -> int:
        """The last one that runs."""
        return len(list(self.net.feature_info)) - 1 if self.token_size else self.indices[-1]

    @property
    def layers_of_outputs(self) -> dict[Name, int]:
        """The layer from which each output comes. -1 is the network's end."""
        layers = dict(zip(self.outputs, self.indices, strict=False))
        return {name: layers.get(name, -1) for name in self.outputs}

    def _probe(self) -> None:
        """Measure the outputs, and delete the weights that pruning left off their way, which DDP would wait for."""
        modes = {module: module.training for module in self.modules()}
        parameters = dict(self.net.named_parameters())
        trainable = {name: parameter.requires_grad for name, parameter in parameters.items()}
        with torch.inference_mode(False), torch.enable_grad():
            found = self.eval().requires_grad_()._run(next(self.parameters()).new_zeros(2, *self.input_size))
        maps = [found[name] for name in MAPS if name in found]
        if any(m.ndim != 4 for m in maps):
            raise KSPDError(f"{self.architecture} gives no feature map to pool. Choose another backbone.")
        used, used_by_maps = _leaves(found.values()), _leaves(maps)
        for name, parameter in parameters.items():
            parameter.requires_grad_(trainable[name])
            owner = name.rpartition(".")[0]
            if parameter not in used and not used.intersection(self.net.get_submodule(owner).parameters()):
                self.net.set_submodule(owner, nn.Identity())
        for module, training in modes.items():
            module.training = training
        self.outputs = tuple(found)
        self.channels = [m.shape[1] for m in maps]
        self.token_size = found["token"].shape[1] if "token" in found else 0
        self.token_weights = [name for name, weight in parameters.items() if weight in used - used_by_maps]
        self.ratio = round(maps[0].shape[2] / maps[-1].shape[2])

    def _run(self, x: Tensor, net: Any = None) -> Tensors:
        net = self.net if net is None else net
        if not self.indices:
            return {"last_map": net.forward_features(x)}
        if "token" not in self.outputs:
            maps = net.forward_intermediates(x, self.indices, norm=True, stop_early=True, intermediates_only=True)
            return dict(zip(self.outputs, maps, strict=True))
        last_attention: dict[str, Any] = {}
        with KeepLastAttention(last_attention):
            final, maps = net.forward_intermediates(x, self.indices, norm=True)
            token = net.forward_head(final, pre_logits=True)
        found = dict(zip(self.outputs[: len(maps) + 1], [*maps, token], strict=True))
        if "attention" in self.outputs and (attention := attention_over(maps[-1], last_attention)) is not None:
            found["attention"] = attention
        return found

    def forward(self, x: Tensor) -> Tensors:
        if not (self.checkpointing and torch.is_grad_enabled()):
            found = self._run(x)
        elif mixes_images(self.net):  # Its batch norms must see the whole batch.
            found = self._run(x, recomputing_blocks(self.net))
        else:
            found = in_checkpointed_parts(self._run, x)
        if "earlier_map" in found:
            height, width = found["last_map"].shape[2:]
            found["earlier_map"] = found["earlier_map"][:, :, : height * self.ratio, : width * self.ratio]
        return found

    @property
    def widths(self) -> list[int]:
        """The channels of each output."""
        return [*self.channels, self.token_size, 1][: len(self.outputs)]

    def join(self, found: Tensors) -> Tensor:
        """The outputs as one tensor on the finer grid, since timm's `forward_features` returns one."""
        first, *others = (found[name] for name in self.outputs)
        height, width = first.shape[2:]

        def spread(x: Tensor) -> Tensor:
            if x.ndim == 2:
                return x[:, :, None, None].expand(-1, -1, height, width)
            return x.repeat_interleave(self.ratio, 2).repeat_interleave(self.ratio, 3)[:, :, :height, :width]

        return torch.cat([first, *map(spread, others)], 1) if others else first

    def split(self, joined: Tensor) -> Tensors:
        first, *others = joined.split(self.widths, 1)
        found = dict(zip(self.outputs, [first, *(x[:, :, :: self.ratio, :: self.ratio] for x in others)], strict=True))
        if "token" in found:
            found["token"] = found["token"][:, :, 0, 0]
        return found


def _leaves(outputs: Iterable[Tensor]) -> set[Tensor]:
    """The parameters that the outputs were computed from."""
    pending = [output.grad_fn for output in outputs]
    nodes: set[Any] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return {node.variable for node in nodes if hasattr(node, "variable")}
