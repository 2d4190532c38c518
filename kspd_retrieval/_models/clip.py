"""CLIP's image towers as they were published: with their activation and their projection, also from open_clip."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from torch import nn

from .._errors import KSPDError

_CONFIG, _WEIGHTS = "open_clip_config.json", "open_clip_model.safetensors"
OPEN_CLIP_ARCHITECTURE = "vit_base_patch16_clip_224"  # Its arguments turn it into any other.
_PLAIN = {"image_size", "layers", "width", "patch_size", "head_width", "mlp_ratio", "patch_dropout"}
_PROJECTIONS = (512, 640, 768, 1024, 1280)


def has_projection(net: Any) -> bool:
    """timm keeps CLIP's projection in the place of a classifier. A fine-tuned model has a real one there."""
    config = getattr(net, "pretrained_cfg", {})
    if not re.match(r"vit_.*_clip_", config.get("architecture", "")) or not isinstance(net.head, nn.Linear):
        return False
    return net.num_classes == config.get("num_classes") and (net.num_classes in _PROJECTIONS or "open_clip" in config)


def needs_quick_gelu(config: Any) -> bool:
    return any("natively QuickGELU" in note for note in getattr(config, "notes", None) or ())


def _file_in(name: str, file: str) -> Path | None:
    source, _, place = name.partition(":")
    if source == "local-dir":
        return Path(place, file) if Path(place, file).is_file() else None
    from huggingface_hub import hf_hub_download

    repository, _, revision = place.partition("@")
    with suppress(Exception):  # The hub's client raises many kinds of error.
        return Path(hf_hub_download(repository, file, revision=revision or None))
    return None


def open_clip_tower(name: str) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """If `hf-hub:ORG/NAME` or `local-dir:FOLDER` is open_clip's, return timm's arguments and `pretrained_cfg`."""
    if not (file := _file_in(name, _CONFIG)):
        return None
    try:
        stored = json.loads(file.read_bytes())
        model, inputs = stored["model_cfg"], stored.get("preprocess_cfg", {})
        vision = model["vision_cfg"]
        if not _PLAIN.issuperset(vision) or not isinstance(vision["layers"], int):
            raise KSPDError(
                f"Of open_clip's image towers kspd reads the plain ViT, and {name} has another. "
                "Name timm's copy of it, or give `model.visual` to kr.evaluate or kr.Index.build."
            )
        args = {"patch_size": vision["patch_size"], "embed_dim": vision["width"], "depth": vision["layers"]}
        args |= {"num_heads": vision["width"] // vision.get("head_width", 64), "mlp_ratio": vision.get("mlp_ratio", 4)}
        args |= {"img_size": vision["image_size"], "act_layer": "quick_gelu" if model.get("quick_gelu") else "gelu"}
        config = {"input_size": (3, vision["image_size"], vision["image_size"]), "num_classes": model["embed_dim"]}
        config |= {"mean": inputs.get("mean", OPENAI_CLIP_MEAN), "std": inputs.get("std", OPENAI_CLIP_STD)}
    except (ValueError, LookupError, TypeError) as error:
        raise KSPDError(f"Cannot read the {_CONFIG} of {name} ({error!r}). Restore it.") from error
    return args, config | {"crop_pct": 1.0}


def open_clip_weights(name: str) -> Path:
    if not (file := _file_in(name, _WEIGHTS)):
        raise KSPDError(f"{name} has no {_WEIGHTS}. Save the weights in that format, because a pickle is never opened.")
    return file
