"""Creating a timm model from its name, from `hf-hub:ORG/NAME` or from `local-dir:FOLDER`."""

import json
from pathlib import Path
from typing import Any

import timm
from timm.layers import PatchEmbed, to_2tuple
from timm.models import load_model_config_from_hf, parse_model_name, split_model_name_tag
from torch import nn

from .._errors import KSPDError, unknown

CONFIG = "config.json"


def is_backbone(name: str) -> bool:
    return timm.is_model(name) and not name.startswith("kspd_")


def architecture_of(name: str) -> str:
    """Of the model at `hf-hub:ORG/NAME` or `local-dir:FOLDER`."""
    try:
        if name.startswith("hf-hub:"):
            return load_model_config_from_hf(name.removeprefix("hf-hub:"))[1]
        return str(json.loads(Path(name.removeprefix("local-dir:"), CONFIG).read_bytes())["architecture"])
    except Exception as error:  # Any key of the file may be wrong, and the hub's client raises many kinds.
        raise KSPDError(f"Cannot read the {CONFIG} of {name} ({error!r}). Check the name, or restore it.") from error


def _registered_name(name: str, pretrained: bool) -> str:
    """The name under which timm knows the architecture, with any tag."""
    if name.startswith("local-dir:") and pretrained:
        folder = Path(name.removeprefix("local-dir:"))
        if folder.is_dir() and not (folder / "model.safetensors").is_file():
            raise KSPDError(f"{folder} has no model.safetensors. Save the weights so: a pickle is never opened.")
    if ":" in name and parse_model_name(name)[0] is not None:
        return architecture_of(name.replace("hf_hub:", "hf-hub:", 1))
    architecture, tag = split_model_name_tag(name)
    if not is_backbone(architecture):
        raise unknown("backbone", name, [model for model in timm.list_models() if is_backbone(model)])
    if tag and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
        raise unknown("backbone", name, tagged)
    return name


def _create(name: str, pretrained: bool, args: dict[str, Any]) -> nn.Module:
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


def _needs_padding(net: nn.Module, img_size: Any) -> bool:
    """A transformer that takes any size still insists on whole patches, unless it is told to pad."""
    embed = getattr(net, "patch_embed", None)
    if not isinstance(embed, PatchEmbed) or embed.strict_img_size or embed.dynamic_img_pad:
        return False
    return any(side % patch for side, patch in zip(to_2tuple(img_size), embed.patch_size, strict=True))


def create_backbone(name: str, pretrained: bool, img_size: Any = None, **args: Any) -> nn.Module:
    """`timm.create_model` for images of `img_size`, with errors that a user can act on."""
    registered = _registered_name(name, pretrained)
    if img_size is None:
        return _create(name, pretrained, args)
    config = timm.get_pretrained_cfg(registered)
    if config is not None and config.fixed_input_size:
        args["img_size"] = img_size
    net = _create(name, pretrained, args)
    return _create(name, pretrained, args | {"dynamic_img_pad": True}) if _needs_padding(net, img_size) else net
