"""Building models: the names that timm learns, and `swap_pool`."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.models import generate_default_cfgs, register_model
from torch import nn

from .._errors import KSPDError, require_between, require_count, require_format
from .backbone import Backbone
from .clip import has_projection
from .head import DEFAULT_HEAD, HEAD_SETTINGS, Head, resolve_head
from .model import FORMAT_VERSION, PooledNet
from .sources import create_backbone

ImageSize = int | tuple[int, int]  # The side of a square, or a height and a width.
WEIGHTS = "model.safetensors"
_DATA_KEYS = ("mean", "std", "crop_pct", "crop_mode", "interpolation", "fixed_input_size")
_PREPROCESSING_KEYS = ("input_size", "crop_pct", "crop_mode")
_LARGEST_SIDE = 4096
WHOLE_PICTURE = {"crop_mode": "border", "crop_pct": 1.0}
_PAPER_SIZE = {"input_size": (3, 448, 448)}

default_cfgs = generate_default_cfgs(
    {"kspd_vgg16": _PAPER_SIZE, "kspd_vgg19": _PAPER_SIZE, "kspd_resnet18": {}, "kspd_resnet50": {}, "kspd_net": {}}
)


def _suited(head: Head, backbone: Backbone) -> Head:
    """Turn off the parts of `head` that this backbone cannot provide."""
    has_token = backbone.token_size > 0
    has_attention = "attention" in backbone.outputs
    joins_token = head.join and has_token
    has_several_parts = len(backbone.channels) > 1 or joins_token
    return replace(
        head,
        focus=True if head.focus == "attention" and not has_attention else head.focus,
        # Default layers stay unnamed, since naming them would change the fingerprints of stored models.
        layers=backbone.indices if head.layers or has_token else None,
        join=joins_token,
        weighed=head.weighed and has_several_parts,
    )


def _assemble(net: Any, variant: str, settings: dict[str, Any], num_classes: int, drop_rate: float) -> PooledNet:
    """Put the head that `settings` describes on the timm model `net`."""
    head = resolve_head({"clip": has_projection(net)} | settings)
    is_projected = head.clip and head.pool == "cls"
    backbone = Backbone(net, head.stages, head.layers, token=head.needs_token, projected=is_projected)
    if head.focus == "learned" and "guide" not in settings:
        head = replace(head, guide=backbone.guide)
    if backbone.outputs[-1] == "token" and not head.pools_token:
        # Only the token's attention was wanted, and this backbone has none.
        backbone.drop_token(keep_layers=head.layers is not None)
    model = PooledNet(backbone, _suited(head, backbone), num_classes, drop_rate)
    config = {key: net.pretrained_cfg[key] for key in _DATA_KEYS if key in net.pretrained_cfg}
    config |= {"architecture": variant, "input_size": backbone.input_size}
    config |= {"num_classes": num_classes, "classifier": "classifier"}
    model.pretrained_cfg = model.default_cfg = config
    model._model_args = model.arguments()  # type: ignore[assignment]  # timm's own saving writes these.
    return model


def _load_weights(model: PooledNet, saved: dict[str, Any], cache_dir: Any) -> None:
    """Load a saved model's weights.

    timm's own loader would fall back on a pickle. With a new classifier, it would also accept a
    file that lacks other weights.
    """
    source = saved.get("hf_hub_id") or saved["file"]
    try:
        if saved["source"] == "hf-hub":
            from huggingface_hub import hf_hub_download

            repository, _, revision = source.partition("@")
            file = Path(hf_hub_download(repository, WEIGHTS, revision=revision or None, cache_dir=cache_dir))
        else:
            file = Path(source, WEIGHTS)
        state = load_file(file)
        if model.num_classes != saved["num_classes"]:
            state = {key: value for key, value in state.items() if not key.startswith("classifier.")}
            state |= model.classifier.state_dict(prefix="classifier.")
        model.load_state_dict(state)
    except (OSError, SafetensorError, RuntimeError, KSPDError) as error:
        raise KSPDError(
            f"Cannot load {WEIGHTS} of {source}: it is missing, damaged, or not made for these settings "
            f"({str(error)[:300]}). Restore it from a copy."
        ) from error


def _create(
    variant: str,
    pretrained: bool,
    *,
    backbone: str,
    backbone_args: dict[str, Any] | None = None,
    num_classes: int | None = None,
    img_size: int | tuple[int, int] | None = None,
    global_pool: str | None = None,
    drop_rate: float = 0.0,
    format_version: int = FORMAT_VERSION,
    hashed_crop: str | None = None,
    pretrained_cfg: Any = None,
    pretrained_cfg_overlay: dict[str, Any] | None = None,
    **others: Any,
) -> PooledNet:
    require_format("The saved model", format_version, FORMAT_VERSION)
    if others.pop("features_only", False):
        raise KSPDError(f"{variant} is a pooling head. For feature maps alone, create {backbone} itself.")
    settings = {"head": "paper"} | {key: others.pop(key) for key in HEAD_SETTINGS if key in others}
    if global_pool:
        settings["pool"] = global_pool
    resolve_head(settings)  # Refuse a mistake before a download.
    is_saved = isinstance(pretrained_cfg, dict) and pretrained_cfg.get("source") in ("local-dir", "hf-hub")
    saved = pretrained_cfg if is_saved else {}
    if saved:
        settings.setdefault("clip", False)
    if num_classes is None:
        num_classes = saved.get("num_classes", 1000)

    # VGG has no stochastic depth, and takes no rate for it, not even 0.
    if not others.get("drop_path_rate"):
        others.pop("drop_path_rate", None)
    args = (backbone_args or {}) | others
    img_size = img_size or args.pop("img_size", None)
    args.pop("img_size", None)
    sides = (img_size, img_size) if isinstance(img_size, int) else img_size
    for side in sides or ():
        require_count("The image size", side, 32)
    net = create_backbone(backbone, pretrained and not saved, img_size, **args)
    model = _assemble(net, variant, settings, num_classes, drop_rate)

    config = model.pretrained_cfg
    if variant.startswith("kspd_vgg"):
        config["input_size"] = (model.in_chans, *_PAPER_SIZE["input_size"][1:])
    config |= {key: saved[key] for key in (*_DATA_KEYS, "input_size") if key in saved}
    if format_version < 3 and config.get("crop_mode") == "border":
        # Those versions took it for "center". The model keeps both its embeddings and its fingerprint.
        config["crop_mode"], hashed_crop = "center", "border"
    model.hashed_crop = hashed_crop
    model._model_args = model.arguments()  # type: ignore[assignment]
    if sides is not None:
        config["input_size"] = (model.in_chans, *sides)
    config |= pretrained_cfg_overlay or {}
    if saved and pretrained:
        _load_weights(model, saved, others.get("cache_dir"))
        if saved.get("label_names") and num_classes == saved["num_classes"]:
            config["label_names"] = saved["label_names"]
    model.unpooled = global_pool == ""
    return model


@register_model
def kspd_net(pretrained: bool = False, backbone: str = "vgg16", **kwargs: Any) -> PooledNet:
    """Any timm `backbone` with any `pool`. `pretrained` applies to the backbone alone."""
    return _create("kspd_net", pretrained, backbone=backbone, **kwargs)


@register_model
def kspd_vgg16(pretrained: bool = False, backbone: str = "vgg16", **kwargs: Any) -> PooledNet:
    """The paper's model: VGG-16 up to conv5_3, at 448 px."""
    return _create("kspd_vgg16", pretrained, backbone=backbone, **kwargs)


@register_model
def kspd_vgg19(pretrained: bool = False, backbone: str = "vgg19", **kwargs: Any) -> PooledNet:
    return _create("kspd_vgg19", pretrained, backbone=backbone, **kwargs)


@register_model
def kspd_resnet18(pretrained: bool = False, backbone: str = "resnet18", **kwargs: Any) -> PooledNet:
    return _create("kspd_resnet18", pretrained, backbone=backbone, **kwargs)


@register_model
def kspd_resnet50(pretrained: bool = False, backbone: str = "resnet50", **kwargs: Any) -> PooledNet:
    return _create("kspd_resnet50", pretrained, backbone=backbone, **kwargs)


def swap_pool(model: nn.Module, pool: str = "kspd", **options: Any) -> PooledNet:
    """Copy a timm model, and give the copy a new head: a pool, a neck and a classifier.

    The backbone keeps its weights. Call `fit_head` next, to fit the new head to your images.

    Args:
        model: A timm model, or a kspd model. It is not changed.
        pool: A name from `list_pools`.
        options: `num_classes`, which defaults to that of `model`; the pool's own options; and the
            recipe's `model.` keys `embed_dim`, `head`, `stages`, `layers`, `focus`, `norm` and
            `sketch_dim`.

    Returns:
        The new model. Calling it returns logits. With `return_embedding=True` it returns the
        logits and the embedding. With no classes, it returns the embedding in place of logits.

    Raises:
        KSPDError: If the pool or an option is unknown, or the backbone has no feature map to pool.

    Example:
        >>> model = kr.swap_pool(timm.create_model("resnet18"), "kspd", num_classes=5)
        >>> logits, embedding = model(torch.rand(2, 3, 224, 224), return_embedding=True)
        >>> logits.shape, embedding.shape
        (torch.Size([2, 5]), torch.Size([2, 512]))
    """
    num_classes = options.pop("num_classes", getattr(model, "num_classes", 0))
    settings: dict[str, Any] = {"head": DEFAULT_HEAD, "pool": pool}
    settings |= {key: options.pop(key) for key in HEAD_SETTINGS if key in options}
    settings["pool_options"] = settings.get("pool_options", {}) | options
    net = model
    preprocessing, last_stage = {}, math.inf
    if isinstance(model, PooledNet):
        net = model.backbone.net
        last_stage = model.backbone.last_stage if model.head.layers else math.inf
        preprocessing = {key: model.pretrained_cfg[key] for key in _PREPROCESSING_KEYS}
        if "cls" not in (pool, model.head.pool) and (layers := model.head.layers):
            # The layers after these may have been cut off.
            settings.setdefault("layers", layers[-1:] if settings.get("stages") == 1 else layers)
    swapped = _assemble(copy.deepcopy(net), "kspd_net", settings, num_classes, 0.0)
    if swapped.backbone.indices and swapped.backbone.last_stage > last_stage:
        raise KSPDError(
            f"The layers after {last_stage} were cut off this model. "
            "Choose among the others, or swap the head into the whole backbone from timm."
        )
    swapped.pretrained_cfg |= preprocessing
    return swapped.train(model.training)


def sides_of(image_size: ImageSize) -> tuple[int, int]:
    """Check an image size that a user gave, and return its height and width."""
    sides = tuple(image_size) if isinstance(image_size, tuple | list) else (image_size, image_size)
    if len(sides) != 2:
        raise KSPDError(f"The image size is one number, or a height and a width, not {image_size!r}.")
    for side in sides:
        require_count("The image size", side, 32)
        require_between("The image size", side, 32, _LARGEST_SIDE)
    return sides[0], sides[1]


def new_model(
    settings: Mapping[str, Any], size: ImageSize | None, overlay: Mapping[str, Any], seed: int = 0
) -> PooledNet:
    """Create the model whose backbone and head `settings` describe, in evaluation mode. This seeds the CPU.

    Args:
        overlay: Keys for its `pretrained_cfg`: the crop, and any classifier's `label_names`.
    """
    torch.default_generator.manual_seed(seed)
    classes = len(overlay.get("label_names", ()))
    model: Any = timm.create_model(
        "kspd_net", num_classes=classes, img_size=size, pretrained_cfg_overlay=dict(overlay), **settings
    )
    return model.eval()


def untrained(
    backbone: str, size: tuple[int, int] | None, head: str = DEFAULT_HEAD, as_in_timm: bool = False
) -> PooledNet:
    """Put a new head on a pretrained backbone. The head is seeded, so every call agrees.

    With `as_in_timm`, it has timm's crop and activation, as in the stored embeddings of format versions 1 and 2.
    """
    net = create_backbone(backbone, pretrained=True, img_size=size, as_published=not as_in_timm)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = _assemble(net, "kspd_net", {"head": head, **({"clip": False} if as_in_timm else {})}, 0, 0.0)
    model.pretrained_cfg |= {} if as_in_timm else WHOLE_PICTURE
    if size is not None:
        model.pretrained_cfg["input_size"] = (model.in_chans, *size)
    return model.eval()
