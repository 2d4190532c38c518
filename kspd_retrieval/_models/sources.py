"""Creates a timm model from its name, from `hf-hub:ORG/NAME` or from `local-dir:FOLDER`."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import timm
from timm.layers import PatchEmbed, to_2tuple
from timm.models import PretrainedCfg, load_model_config_from_hf, parse_model_name, split_model_name_tag
from torch import nn

from .._errors import KSPDError, unknown
from .clip import OPEN_CLIP_ARCHITECTURE, needs_quick_gelu, open_clip_tower, open_clip_weights

CONFIG = "config.json"
_LARGEST_OWN_SIDE, _USUAL_SIDE = 512, 224
_PLAIN_TRANSFORMERS = ("timm.models.vision_transformer", "timm.models.deit", "timm.models.eva")


def is_backbone(name: str) -> bool:
    """Return whether `name` is one of timm's own models, and not one that this library adds."""
    return timm.is_model(name) and not name.startswith("kspd_")


def _saved_config(name: str) -> tuple[str, dict[str, Any]]:
    """Return the architecture and the `pretrained_cfg` of the model at `hf-hub:ORG/NAME` or `local-dir:FOLDER`."""
    try:
        if name.startswith(("hf-hub:", "hf_hub:")):
            config, architecture, *_ = load_model_config_from_hf(name.partition(":")[2])
            return architecture, config
        stored = json.loads(Path(name.removeprefix("local-dir:"), CONFIG).read_bytes())
        return str(stored["architecture"]), stored.get("pretrained_cfg", stored)
    except Exception as error:
        # Any key of the file may be wrong, and the hub's client raises many kinds of error.
        if tower := open_clip_tower(name):
            return OPEN_CLIP_ARCHITECTURE, tower[1] | {"open_clip": tower[0]}
        raise KSPDError(
            f"Cannot read the {CONFIG} of {name} ({error!r}). Check the name, or restore the file."
        ) from error


def architecture_of(name: str) -> str:
    architecture, _ = _saved_config(name)
    return architecture


def _registered_name(name: str, pretrained: bool) -> str:
    """Check a backbone's name, and return the name under which timm's registry knows it."""
    if name.startswith("local-dir:") and pretrained:
        folder = Path(name.removeprefix("local-dir:"))
        if (folder / CONFIG).is_file() and not any(folder.glob("*model.safetensors")):
            raise KSPDError(
                f"{folder} has no model.safetensors. Save the weights in that format, because a pickle is never opened."
            )
    place = Path(name.removeprefix("local-dir:"))
    is_ours = (place / "model" / CONFIG).is_file() or (place / "catalogue.sqlite").is_file()
    if not is_ours and ":" in name and parse_model_name(name)[0] is not None:
        if not architecture_of(name).startswith("kspd_"):
            return architecture_of(name)
        is_ours = True
    if is_ours and not is_backbone(name):
        raise KSPDError(f"{name} is a trained kspd model, not a backbone. Go on from it with `kspd train --from`.")

    architecture, tag = split_model_name_tag(name)
    if not is_backbone(architecture):
        backbones = [model for model in timm.list_models() if is_backbone(model)]
        raise unknown("backbone", name, backbones)
    if tag:
        tagged_names = timm.list_pretrained(f"{architecture}.*")
        if name not in tagged_names:
            raise unknown("backbone", name, tagged_names)
    return name


class UsualInput(NamedTuple):
    """The input that a backbone gets unless it is told otherwise.

    Attributes:
        step: Another input's sides should be multiples of this. With None, the backbone should keep its size.
        crop_pct: The share of a picture's shorter side that the backbone was evaluated on.
    """

    height: int
    width: int
    step: int | None
    crop_pct: float = 1.0


def usual_input(name: str) -> UsualInput:
    """Return the size that a backbone was trained at, or 224 px if that is over 512, as DINOv2's 518 is."""
    registered = _registered_name(name, pretrained=False)
    config = _saved_config(name)[1] if ":" in name else vars(timm.get_pretrained_cfg(registered) or PretrainedCfg())
    _, height, width = config.get("input_size", (3, _USUAL_SIDE, _USUAL_SIDE))
    patch = re.search(r"_patch(\d+)", registered)
    if patch and timm.model_entrypoint(registered).__module__ in _PLAIN_TRANSFORMERS:
        step = config.get("open_clip", {}).get("patch_size", int(patch[1]))
    elif config.get("fixed_input_size"):  # Its windows or its token mixing may suit no other size.
        return UsualInput(height, width, None)
    else:
        step = 32
    if max(height, width) > _LARGEST_OWN_SIDE:
        height = width = _USUAL_SIDE
    return UsualInput(height, width, step if height == width else None, config.get("crop_pct") or 1.0)


def _create(name: str, pretrained: bool, args: dict[str, Any]) -> nn.Module:
    try:
        return timm.create_model(name, pretrained=pretrained, **args)
    except TypeError as error:
        raise KSPDError(f"The backbone {name} does not take these arguments: {error}.") from error
    except Exception as error:  # timm and the hub's client raise many kinds of error.
        if not pretrained:
            raise KSPDError(f"Cannot build the backbone {name}: {error}") from error
        cause = str(error).strip().splitlines()[0]
        raise KSPDError(
            f"Cannot get the pretrained weights of {name} ({cause}). "
            "Check the connection to huggingface.co, name a saved copy as local-dir:FOLDER, "
            "or choose another backbone."
        ) from error


def _needs_padding(net: nn.Module, img_size: Any) -> bool:
    """Return whether `net` would refuse images of `img_size` unless it is told to pad them.

    A transformer that takes any size still requires a whole number of patches along each side.
    """
    embed = getattr(net, "patch_embed", None)
    if not isinstance(embed, PatchEmbed) or embed.strict_img_size or embed.dynamic_img_pad:
        return False
    sides = to_2tuple(img_size)
    return any(side % patch for side, patch in zip(sides, embed.patch_size, strict=True))


def _from_open_clip(name: str, config: dict[str, Any], pretrained: bool, args: dict[str, Any]) -> nn.Module:
    overlay = {key: value for key, value in config.items() if key != "open_clip"}
    overlay |= {"file": str(open_clip_weights(name))} if pretrained else {}
    args = config["open_clip"] | {"num_classes": config["num_classes"], "pretrained_cfg_overlay": overlay} | args
    net: Any = _create(OPEN_CLIP_ARCHITECTURE, pretrained, args)
    net.pretrained_cfg["open_clip"] = True
    return net


def create_backbone(
    name: str, pretrained: bool, img_size: Any = None, as_published: bool = True, **args: Any
) -> nn.Module:
    """Call `timm.create_model` for images of `img_size`, and turn its errors into a KSPDError.

    With `as_published`, weights that were trained with QuickGELU get it, though timm's plain name does not give it.
    """
    registered = _registered_name(name, pretrained)
    if ":" in name and "open_clip" in (stored := _saved_config(name)[1]):
        return _from_open_clip(name, stored, pretrained, args | ({"img_size": img_size} if img_size else {}))
    config = timm.get_pretrained_cfg(registered)
    if pretrained and as_published and ":" not in name and needs_quick_gelu(config):
        args.setdefault("act_layer", "quick_gelu")
    if img_size is None:
        return _create(name, pretrained, args)
    if config is not None and config.fixed_input_size:
        args["img_size"] = img_size
    net = _create(name, pretrained, args)
    if _needs_padding(net, img_size):
        return _create(name, pretrained, args | {"dynamic_img_pad": True})
    return net
