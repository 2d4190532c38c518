"""Saves and loads an index's own copy of its model, in a sub-folder named after its fingerprint."""

from pathlib import Path

from ..._console import warn
from ..._errors import KSPDError
from ..._files import delete
from ..._models import PooledNet, fingerprint, load_model, save_model
from ..store import model_name


def store_model(model: PooledNet, folder: Path) -> str:
    """Save the model in the index's folder unless it is there already, and return its name."""
    name = model_name(model)
    if not (folder / name).exists():
        save_model(model, folder / name)
    return name


def stored_model(folder: Path, name: str) -> PooledNet:
    """Load the model `name` from the index's folder, and check it against its fingerprint."""
    path = folder / name
    if not path.is_dir():
        raise FileNotFoundError(path)  # `FolderStore.read` tries again, or explains the error.
    model = load_model(path)
    if not name.endswith(fingerprint(model)):
        raise KSPDError(f"{path} is damaged. Restore it, or run `kspd index rebuild --model MODEL`.")
    return model


def store_or_repair_model(model: PooledNet, folder: Path) -> str:
    """Like `store_model`, but it also replaces a damaged copy of the same model."""
    name = store_model(model, folder)
    try:
        stored_model(folder, name)
    except KSPDError:
        warn(f"{folder / name} is damaged, so the model is saved there again.")
        delete(folder / name)
        store_model(model, folder)
    return name
