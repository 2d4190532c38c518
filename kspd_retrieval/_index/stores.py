"""Chooses the kind of store from an index's path or address."""

from .._errors import KSPDError
from .._files import StrPath, absolute
from .._models import ModelSource
from .folder import FolderStore
from .store import Store


def open_store(index: StrPath, device: str | None = None, model: ModelSource | None = None) -> Store:
    """Return the store for `index`, which is a folder or `milvus://HOST:PORT/NAME`."""
    if not str(index).lower().startswith("milvus:"):
        return FolderStore(absolute(index), device, model)
    try:
        from .milvus import MilvusStore
    except ModuleNotFoundError as error:
        raise KSPDError(
            f"An index in Milvus needs {error.name}. Install it with: pip install 'kspd-retrieval[milvus]'"
        ) from error
    return MilvusStore(str(index), device, model)
