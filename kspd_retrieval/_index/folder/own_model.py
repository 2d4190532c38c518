"""An index's own copy of its model, in a folder that is named after the model's fingerprint."""

from pathlib import Path

from ..._console import warn
from ..._errors import KSPDError
from ..._files import delete
from ..._models import PooledNet, fingerprint, load_model, save_model
from ..store import model_name


def store_model(model: PooledNet, folder: Path) -> str:
    if not (folder / (name := model_name(model))).exists():
        save_model(model, folder / name)
    return name


def stored_model(folder: Path, name: str) -> PooledNet:
    if not (folder / name).is_dir():
        raise FileNotFoundError(folder / name)
    model = load_model(folder / name)
    if not name.endswith(fingerprint(model)):
        raise KSPDError(f"{folder / name} is damaged. Restore it, or run `kspd index rebuild --model MODEL`.")
    return model


def replace_model(model: PooledNet, folder: Path) -> str:
    name = store_model(model, folder)
    try:
        stored_model(folder, name)
    except KSPDError:
        warn(f"Writing the damaged {folder / name} again.")
        delete(folder / name)
    return store_model(model, folder)
