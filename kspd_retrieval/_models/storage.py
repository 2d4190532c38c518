"""Saving a model in timm's format, and finding the one that a user's MODEL means."""

import json
import re
from collections.abc import Sequence
from contextlib import closing, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

import timm
import torch
from safetensors.torch import save
from timm.data import resolve_model_data_config
from timm.utils import ModelEma
from torch import Tensor, nn

from .._errors import KSPDError, unknown
from .._files import StrPath, absolute, atomically, require_unused
from .._pooling import list_pools, package_of_pool
from .._sqlite import begin_reading, explained
from .factory import WEIGHTS, ImageSize, sides_of, untrained
from .identity import OWN, fingerprint
from .model import PooledNet
from .own import OwnModel
from .sources import CONFIG, architecture_of, is_backbone, usual_input

ModelSource = StrPath | nn.Module
DEFAULT_BACKBONE = "resnet18"
CATALOGUE = "catalogue.sqlite"
HELD_OUT = "held_out.npz"
NO_MODEL = "none"  # The fingerprint of vectors that are the user's own.
_WRAPPED = {"module", "_orig_mod", "base_model", "model"}
_Module = TypeVar("_Module", bound=nn.Module)


def _inside(model: object) -> PooledNet | None:
    """The kspd model inside DDP, torch.compile, an EMA or peft. A user's own wrapper may compute something else."""
    model = model.ema if isinstance(model, ModelEma) else model
    while isinstance(model, nn.Module) and not isinstance(model, PooledNet):
        children = dict(model.named_children())
        package = next(kind for kind in type(model).__mro__ if "forward" in vars(kind)).__module__.partition(".")[0]
        is_wrapper = package in ("torch", "timm", "peft") and len(children) == 1 and children.keys() <= _WRAPPED
        model = children.popitem()[1] if is_wrapper else None
    return model if isinstance(model, PooledNet) else None


def _copy_of(model: _Module) -> _Module:
    """Pruning and weight norm leave computed tensors on a module, which `deepcopy` alone refuses."""
    values = (value for module in model.modules() for value in vars(module).values())
    computed = {id(x): x.detach().clone() for x in values if isinstance(x, Tensor) and not x.is_leaf}
    return deepcopy(model, computed).float().eval()


def _unwrapped(model: nn.Module) -> PooledNet:
    inner = _inside(model)
    if inner is None or isinstance(inner, OwnModel):
        raise KSPDError(
            f"A {type(model).__name__} is not a kspd model. Make a timm model one with swap_pool(model). "
            "Any other module can be measured and indexed as it is, and saved with its own `state_dict`."
        )
    return inner


@torch.no_grad()
def _behaviour(model: PooledNet) -> list[Tensor]:
    """The maps count too, since a head that was never fitted gives any maps nearly the same embedding."""
    shape = resolve_model_data_config(model)["input_size"]
    image = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    found = model.to(memory_format=torch.contiguous_format).backbone(image)
    return [x.nan_to_num() for x in (*found.values(), *model.from_maps(found))]


def _require_reopening(model: PooledNet, folder: Path) -> None:
    """Raise unless the model that was written to `folder` computes what `model` does."""
    try:
        expected, opened = _behaviour(load_model(model, copy=True).cpu()), _from_timm(f"local-dir:{folder}").eval()
        own = dict(model.named_buffers())
        for name, buffer in opened.named_buffers():  # Those that are computed and not stored get the same rounding.
            buffer.copy_(buffer.to(own.get(name, buffer).dtype))
        pairs = zip(expected, _behaviour(opened), strict=True)
        if all(a.shape == b.shape and (a - b).norm() <= 1e-3 * a.norm() for a, b in pairs):
            return
        cause = "it would give other embeddings"
    except (KSPDError, RuntimeError, ValueError, TypeError, AttributeError) as error:
        keys = re.search(r'key\(s\) in state_dict: "(.*?)"', str(error.__cause__))
        cause = f"timm's model and this one differ at {keys[1]}" if keys else " ".join(str(error).split())[:200]
    raise KSPDError(
        f"This model could not be opened again, so nothing was saved: {cause}. A saved model is rebuilt from the name "
        f"{model.backbone.architecture}, without any change to its layers. Merge adapters into the weights first, as "
        "with peft's merge_and_unload(), end pruning with prune.remove, and save before reparameterising or "
        "quantising. Or keep model.state_dict() with the code that builds it, and give torch.nn.Sequential(model) "
        "with no classes to kr.evaluate or kr.Index.build."
    )


def _config(model: PooledNet, names: Sequence[str] | None) -> dict[str, Any]:
    """Return what timm needs to build the model. Its own writer would also record local paths."""
    inputs = resolve_model_data_config(model) | {"num_classes": model.num_classes, "classifier": "classifier"}
    inputs["fixed_input_size"] = model.pretrained_cfg.get("fixed_input_size", False)
    config = {
        "architecture": model.pretrained_cfg["architecture"],
        "num_classes": model.num_classes,
        "num_features": model.num_features,
        "global_pool": model.head.pool,
    }
    if package := package_of_pool(model.head.pool):  # Only ever shown in a message.
        config["pool_package"] = package
    if names and model.num_classes:
        config["label_names"] = names
    return config | {"model_args": model.arguments(), "pretrained_cfg": inputs}


def save_model(model: nn.Module, folder: StrPath, classes: Sequence[str] | None = None) -> None:
    """Save a model as a folder with `config.json` and `model.safetensors`.

    Every command takes that folder as MODEL. timm opens it as `local-dir:FOLDER`.

    Args:
        model: A kspd model. It may be wrapped in DDP, `torch.compile` or timm's EMA.
        folder: A new or empty folder.
        classes: The names of the classifier's outputs, in order. The default is `model.classes`.

    Raises:
        KSPDError: If `folder` is not empty, `model` is not a kspd model, `classes` has the wrong
            length, or the saved model would not open with the same embeddings, as after adding adapters.

    Example:
        >>> model = kr.swap_pool(timm.create_model("resnet18"), num_classes=2)
        >>> kr.save_model(model, "my-model", classes=["apple", "pear"])
        >>> kr.load_model("my-model").classes
        ['apple', 'pear']
    """
    model = _unwrapped(model)
    target = absolute(folder)
    names = model.classes if classes is None else [str(name) for name in classes]
    if names and model.num_classes and len(names) != model.num_classes:
        raise KSPDError(f"The model has {model.num_classes} classes, but {len(names)} names were given.")
    try:
        json.dumps(model.arguments())
    except TypeError as error:
        raise KSPDError(f"Cannot save the backbone's arguments ({error}). Give its layers by name.") from None
    require_unused(target)
    with atomically(target) as partial:
        partial.mkdir()
        (partial / CONFIG).write_text(json.dumps(_config(model, names), indent=2))
        state = {  # safetensors refuses channels-last or shared tensors.
            key: value.cpu().clone(memory_format=torch.contiguous_format)
            for key, value in model.state_dict().items()
            if isinstance(value, Tensor) and not value.is_quantized  # The check below then refuses the model.
        }
        # Its `save_file` would make a file that only the owner can read.
        (partial / WEIGHTS).write_bytes(save(state))
        if model.held_out:
            (partial / HELD_OUT).write_bytes(model.held_out)
        _require_reopening(model, partial)


def classes_in(folder: Path) -> list[str]:
    """The classes that a saved model was trained on, read without loading it."""
    try:
        return list(json.loads((folder / CONFIG).read_bytes()).get("label_names", []))
    except (OSError, ValueError, AttributeError) as error:
        raise KSPDError(f"Cannot read {folder / CONFIG} ({error}). Restore it from a copy.") from error


def _saved_in(folder: Path) -> Path:
    """The saved model that a run's folder or an index holds."""
    if (folder / CATALOGUE).is_file():
        with explained(folder), closing(begin_reading(folder / CATALOGUE)[0]) as catalogue:
            for (name,) in catalogue.execute("SELECT value FROM settings WHERE key = 'model'"):
                if json.loads(name).startswith((f"model-{NO_MODEL}", f"model-{OWN}")):
                    raise KSPDError(f"The index {folder} is of your own vectors or module, and holds no model.")
                return folder / json.loads(name)
    for candidate in (folder, folder / "model"):
        if (candidate / CONFIG).is_file():
            return candidate
    if (folder / "checkpoints").is_dir():
        raise KSPDError(f"The run in {folder} has not finished. Repeat its `kspd train` command with --resume.")
    raise KSPDError(f"{folder} holds no model. Give the folder of a run, of a saved model or of an index.")


def _require_its_pool(folder: Path) -> None:
    with suppress(OSError, ValueError, LookupError, TypeError):  # Loading says what else is wrong with the file.
        config = json.loads((folder / CONFIG).read_bytes())
        pool, package = config["global_pool"], config["pool_package"]
        if pool not in list_pools():
            raise KSPDError(f"{folder} uses the pool {pool!r}, which came from the package {package!r}. Install that.")


def _from_timm(name: str) -> PooledNet:
    architecture = architecture_of(name)
    if not architecture.startswith("kspd_"):
        raise KSPDError(f"{name} is a plain {architecture}. Train on it as model.backbone, or use swap_pool.")
    try:
        with torch.random.fork_rng(devices=[]):  # Loading leaves the caller's random numbers alone.
            return _unwrapped(timm.create_model(name, pretrained=True))
    except KSPDError:
        raise
    except Exception as error:  # Any key of the file may be wrong, and the hub's client raises many kinds.
        raise KSPDError(f"Cannot read the {CONFIG} of {name} ({error!r}). Check the name, or restore it.") from error


def names_backbone(model: ModelSource | None) -> bool:
    """Whether MODEL is a plain timm model, with no head of ours. A folder of that name wins."""
    if not isinstance(model, str):
        return model is None
    in_folder = model.startswith("local-dir:") and any(Path(model.removeprefix("local-dir:")).glob(f"*{CONFIG}"))
    if in_folder or model.startswith("hf-hub:"):
        return is_backbone(architecture_of(model))
    return not Path(model).exists() and is_backbone(model)


def _saved_model(name: str) -> PooledNet:
    """Load the kspd model in a folder or on the hub."""
    if name.startswith("hf-hub:"):
        return _from_timm(name).eval()
    if absolute(name).is_dir():
        folder = _saved_in(absolute(name))
        _require_its_pool(folder)
        model = _from_timm(f"local-dir:{folder}").eval()
        model.held_out = (folder / HELD_OUT).read_bytes() if (folder / HELD_OUT).is_file() else None
        return model
    kinds = "MODEL is the folder of a run, a saved model or an index, or the name of a timm backbone."
    if Path(name).name != name or Path(name).exists():
        raise KSPDError(f"{name} is not a folder. {kinds}")
    backbones = list(filter(is_backbone, timm.list_models()))
    raise KSPDError(f"{unknown('model', name, backbones)} {kinds}")


def _require_size(model: PooledNet, size: tuple[int, int]) -> None:
    height, width = resolve_model_data_config(model)["input_size"][1:]
    if (height, width) != size:
        raise KSPDError(
            f"This model was fitted to images of {height} x {width} px, not {size[0]} x {size[1]}. "
            "Leave out the image size, which is for a backbone's name, or train with data.image_size."
        )


def load_model(
    model: ModelSource | None = None, *, image_size: ImageSize | None = None, copy: bool = False
) -> PooledNet:
    """Load a model onto the CPU, in evaluation mode.

    Args:
        model: MODEL, by default "resnet18". A plain backbone gets its pretrained weights and the head
            that `swap_pool` gives it, which `fit_head` can then fit. A model object is returned unchanged.
        image_size: For a plain backbone, the side of its input in pixels, or its height and width. The default
            is the backbone's own size, or 224 if that is over 512. The input shows the whole picture, padded.
        copy: For a model object, return a copy of it, in fp32 and in evaluation mode. The object may then be any
            module from images to vectors.

    Returns:
        A model like that of `swap_pool`. Its `embed` method turns normalised images into embeddings
        of unit length. Its `classes` names the classifier's outputs.

    Raises:
        KSPDError: If the model is missing or damaged, a newer release saved it, or it is a kspd model
            for another `image_size`.

    Example:
        >>> model = kr.load_model("runs/photos")
        >>> config = timm.data.resolve_model_data_config(model)
        >>> pixels = timm.data.create_transform(**config)(Image.open("query.jpg"))
        >>> model.embed(pixels[None]).shape
        torch.Size([1, 512])
    """
    if names_backbone(model):
        name = str(model or DEFAULT_BACKBONE)
        return untrained(name, usual_input(name)[:2] if image_size is None else sides_of(image_size))
    if callable(model) and not isinstance(model, nn.Module):
        raise KSPDError("MODEL cannot be a function. Give the model itself, or a torch.nn.Module that calls it.")
    if not isinstance(model, nn.Module):
        loaded = _saved_model(str(model).removeprefix("local-dir:"))
    elif copy and (inner := _inside(model)) is not None:
        loaded = _copy_of(inner)
    elif copy:
        inputs = {} if image_size is None else {"input_size": (3, *sides_of(image_size))}
        return OwnModel(_copy_of(model).cpu(), inputs)
    else:
        loaded = _unwrapped(model)
    if image_size is not None:
        _require_size(loaded, sides_of(image_size))
    return loaded


def model_of_embeddings(
    model: ModelSource | None, stored_fingerprint: str, own_size: ImageSize | None = None
) -> PooledNet:
    """Load a copy of MODEL, to use with stored embeddings. The caller compares the fingerprints.

    Stored embeddings of a plain backbone may be of timm's own size and crop, and of the head "tuned" too. The
    backbone then gets those. `own_size` is the input's, if they are of an `OwnModel`.
    """
    is_own = isinstance(model, nn.Module) and _inside(model) is None
    loaded = load_model(model, image_size=own_size if is_own else None, copy=True)
    if names_backbone(model) and fingerprint(loaded) != stored_fingerprint:
        for head in ("joined", "tuned"):
            released = untrained(str(model or DEFAULT_BACKBONE), None, head, as_in_timm=True)
            if fingerprint(released) == stored_fingerprint:
                return released
    return loaded
