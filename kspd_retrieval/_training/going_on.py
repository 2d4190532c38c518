"""Going on from a trained model. Its backbone, focus and pools are kept, and its neck and classifier fitted again."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from timm.data import resolve_model_data_config
from torch import nn

from .._data import Splits
from .._errors import KSPDError
from .._files import StrPath, absolute, digest_of
from .._models import PooledNet, load_model, names_backbone
from .._recognition import HeldOut
from .recipe import Model, Recipe
from .recipe_files import flattened, with_overrides


def going_on(recipe: Recipe, source: StrPath, overrides: Mapping[str, Any]) -> Recipe:
    """Return the recipe with the architecture and the input of the model `source`."""
    if isinstance(source, nn.Module):
        raise KSPDError("A run records the folder that it went on from. Save the model with kr.save_model first.")
    if names_backbone(source):
        raise KSPDError(f"{source} is a plain backbone, with no head to go on from. Give it as model.backbone.")
    name = str(source) if str(source).startswith("hf-hub:") else str(absolute(str(source).removeprefix("local-dir:")))
    model = load_model(name)
    head, inputs = model.head, resolve_model_data_config(model)
    section = {key: value for key, value in asdict(head).items() if key in Model.model_fields}
    section |= {"backbone": model.backbone.architecture, "focus": "learned" if model.focus else bool(head.focus)}
    section["head"] = "joined" if head.weighed or head.join else "paper" if head.norm == "batch" else "tuned"
    data = {"image_size": tuple(inputs["input_size"][1:]), **{key: inputs[key] for key in ("crop_pct", "crop_mode")}}
    settings = recipe.model_dump() | {"model": section}
    result = with_overrides(settings, {"data": data, "train.start_from": name})

    asked, got = dict(flattened(recipe.model_dump())), dict(flattened(result.model_dump()))
    if isinstance(side := asked["data.image_size"], int):
        asked["data.image_size"] = side, side
    for key, _ in flattened(overrides):
        if key.startswith(("model.", "data.image_size", "data.crop_")) and asked.get(key) not in (got.get(key), "auto"):
            raise KSPDError(
                f"{source} has {key}={got.get(key)!r}, which a run that goes on from it keeps. Leave it out."
            )
    return result


def model_to_go_on(recipe: Recipe, classes: Sequence[str]) -> PooledNet:
    """Load the model with a new classifier, as `build_model` creates one."""
    model = load_model(recipe.train.start_from)
    torch.manual_seed(recipe.train.seed)
    classifies = recipe.loss.softmax > 0 or recipe.train.method == "svm"
    model.reset_classifier(len(classes) if classifies else 0)
    if classifies:
        model.pretrained_cfg["label_names"] = list(classes)
    model.held_out = None
    model.set_grad_checkpointing(recipe.train.grad_checkpointing)
    return model


def validation_of_start(recipe: Recipe) -> HeldOut | None:
    """Return what the first model was validated on, if it learned its other images by gradient steps."""
    content = load_model(recipe.train.start_from).held_out if recipe.train.start_from else None
    held = HeldOut.parse(content) if content else None
    if held is None or not held.evidence.is_learned.any():
        return None
    return held if 2 * len(set(held.evidence.digests.tolist())) < sum(held.class_sizes.values()) else None


def without_learned_validation(recipe: Recipe, splits: Splits) -> Splits:
    """Validate the first model's classes on its own validation images. Those that it learned would flatter it."""
    if not splits.val or not (held := validation_of_start(recipe)):
        return splits
    digests, samples = set(held.evidence.digests.tolist()), sorted([*splits.train, *splits.val], key=lambda s: s.path)
    earlier = {each.path for each in samples if each.label in held.class_sizes and digest_of(each.path) in digests}
    if not earlier:  # These are other photographs.
        return splits
    val = earlier | {sample.path for sample in splits.val if sample.label not in held.class_sizes}
    scenes = {sample.scene for sample in samples if sample.path in val} - {None}
    train = [sample for sample in samples if sample.path not in val and sample.scene not in scenes]
    untrained = {sample.label for sample in splits.train} - {sample.label for sample in train}
    trained = {sample.path for sample in samples if sample.label in untrained}.union(each.path for each in train)
    return Splits(
        [sample for sample in samples if sample.path in trained],
        [sample for sample in samples if sample.path not in trained],
        splits.test,
    )
