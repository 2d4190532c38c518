"""Any timm model, cut down to the feature maps of its last one or two stages."""

from typing import Any

import timm
import torch
from timm.models import get_model_args, parse_model_name, split_model_name_tag
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._errors import KSPDError, unknown
from .recomputing import mixes_images, recomputing_blocks

_CHECKPOINTED_PARTS = 4


def is_backbone(name: str) -> bool:
    return timm.is_model(name) and not name.startswith("kspd_")


def create_backbone(name: str, pretrained: bool, img_size: Any = None, **args: Any) -> nn.Module:
    """`timm.create_model`, with errors that a user can act on."""
    if ":" not in name or parse_model_name(name)[0] is None:
        architecture, tag = split_model_name_tag(name)
        if not is_backbone(architecture):
            raise unknown("backbone", name, [model for model in timm.list_models() if is_backbone(model)])
        if tag and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
            raise unknown("backbone", name, tagged)
        config = timm.get_pretrained_cfg(name)
        if img_size is not None and config is not None and config.fixed_input_size:
            args["img_size"] = img_size
    try:
        return timm.create_model(name, pretrained=pretrained, **args)
    except TypeError as error:
        raise KSPDError(f"The backbone {name} does not take these arguments: {error}.") from error
    except Exception as error:  # The hub's client raises many kinds, and timm some of its own.
        if not pretrained:
            raise KSPDError(f"Cannot build the backbone {name}: {error}") from error
        raise KSPDError(
            f"Cannot get the pretrained weights of {name} ({str(error).strip().splitlines()[0]}). Check the "
            "connection to huggingface.co, name a saved copy as local-dir:FOLDER, or choose another backbone."
        ) from error


def _stage_indices(net: Any, stages: int) -> list[int]:
    """The last stage, and before it the last one with a finer grid; in a plain transformer, two thirds up."""
    info = list(net.feature_info)
    last = len(info) - 1
    if isinstance(dict(net.named_modules()).get(info[last]["module"]), nn.MaxPool2d):
        last -= 1  # VGG lists its final max-pool as a stage. The paper stops before it, at conv5_3.
    finer = [i for i in range(last) if info[i]["reduction"] < info[last]["reduction"]]
    earlier = finer[-1] if finer else (2 * last) // 3
    return [earlier, last] if stages == 2 and earlier < last else [last]


class Backbone(nn.Module):
    """Images to a list of maps (B, C, H, W), the earlier stage first. It takes `net` apart.

    Attributes:
        architecture, args: What `timm.create_model` needs to build `net` again.
        channels: Of each map.
        ratio: How many times as fine the earlier map's grid is.
    """

    def __init__(self, net: Any, stages: int) -> None:
        super().__init__()
        if "architecture" not in getattr(net, "pretrained_cfg", {}) or not hasattr(net, "forward_features"):
            raise KSPDError(f"A backbone is a whole model from timm.create_model, not a {type(net).__name__}.")
        self.architecture: str = net.pretrained_cfg["architecture"]
        self.args = {key: value for key, value in get_model_args(net).items() if key != "num_classes"}
        self.args.pop("global_pool", None)
        self.net, self.checkpointing, self.ratio = net, False, 1
        self.indices = _stage_indices(net, stages) if hasattr(net, "forward_intermediates") else []
        if self.indices:
            net.prune_intermediate_layers(self.indices, prune_head=True)
        else:
            net.reset_classifier(0)
        self._probe()

    @property
    def input_size(self) -> tuple[int, int, int]:
        channels, height, width = self.net.pretrained_cfg.get("input_size", (3, 224, 224))
        size = self.args.get("img_size", (height, width))
        height, width = (size, size) if isinstance(size, int) else size
        return self.args.get("in_chans", channels), height, width

    def _probe(self) -> None:
        """Measure the maps, and delete the weights that pruning left off their way, which DDP would wait for."""
        modes = {module: module.training for module in self.modules()}
        parameters = dict(self.net.named_parameters())
        trainable = {name: parameter.requires_grad for name, parameter in parameters.items()}
        with torch.inference_mode(False), torch.enable_grad():
            maps = self.eval().requires_grad_()._maps(next(self.parameters()).new_zeros(1, *self.input_size))
        if any(m.ndim != 4 for m in maps):
            raise KSPDError(f"{self.architecture} gives no feature map to pool. Choose another backbone.")
        used = _leaves(maps)
        for name, parameter in parameters.items():
            parameter.requires_grad_(trainable[name])
            owner = name.rpartition(".")[0]
            if parameter not in used and not used.intersection(self.net.get_submodule(owner).parameters()):
                self.net.set_submodule(owner, nn.Identity())
        for module, training in modes.items():
            module.training = training
        self.channels = [m.shape[1] for m in maps]
        self.ratio = round(maps[0].shape[2] / maps[-1].shape[2])

    def _maps(self, x: Tensor, net: Any = None) -> list[Tensor]:
        net = self.net if net is None else net
        if not self.indices:
            return [net.forward_features(x)]
        return net.forward_intermediates(x, self.indices, norm=True, stop_early=True, intermediates_only=True)

    def _checkpointed_maps(self, x: Tensor) -> list[Tensor]:
        if mixes_images(self.net):  # Its batch norms must see the whole batch.
            return self._maps(x, recomputing_blocks(self.net))
        # Parts of the batch work for every architecture, also for one without blocks.
        parts = [checkpoint(self._maps, part, use_reentrant=False) for part in x.chunk(_CHECKPOINTED_PARTS)]
        return [torch.cat(pieces) for pieces in zip(*parts, strict=True)]

    def forward(self, x: Tensor) -> list[Tensor]:
        *earlier, last = self._checkpointed_maps(x) if self.checkpointing and torch.is_grad_enabled() else self._maps(x)
        return [m[:, :, : last.shape[2] * self.ratio, : last.shape[3] * self.ratio] for m in earlier] + [last]

    def join(self, maps: list[Tensor]) -> Tensor:
        """The maps as one tensor on the finer grid, since timm's `forward_features` returns one."""
        if len(maps) == 1:
            return maps[0]
        earlier, last = maps
        spread = last.repeat_interleave(self.ratio, 2).repeat_interleave(self.ratio, 3)
        return torch.cat([earlier, spread[:, :, : earlier.shape[2], : earlier.shape[3]]], 1)

    def split(self, joined: Tensor) -> list[Tensor]:
        *earlier, last = joined.split(self.channels, 1)
        return [*earlier, last[:, :, :: self.ratio, :: self.ratio]]


def _leaves(outputs: list[Tensor]) -> set[Tensor]:
    """The parameters that the outputs were computed from."""
    pending = [output.grad_fn for output in outputs]
    nodes: set[Any] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return {node.variable for node in nodes if hasattr(node, "variable")}
