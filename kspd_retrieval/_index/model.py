"""Keeps, checks and loads the model that embeds an index's images. A store knows only its name."""

import json
import threading
from pathlib import Path

from .._distributed import Processes
from .._embedding import Runner
from .._errors import KSPDError
from .._models import ModelSource, PooledNet, classes_in, fingerprint, load_model, model_of_embeddings
from .records import migrated_label
from .store import Store


def name_of(model: PooledNet) -> str:
    return f"model-{fingerprint(model)}"


def fingerprint_in(name: str) -> str:
    return name.removeprefix("model-")


def trained_classes(store: Store) -> set[str | None]:
    """Return the classes that the index's model was trained on."""
    if store.folder:
        labels = classes_in(store.folder / store.state.settings.model)
    else:
        labels = json.loads(store.documents("index", ["trained"]).get("trained", b"[]"))
    return set(map(migrated_label, labels))


def kept_model(path: Path, name: str) -> PooledNet:
    if not path.is_dir():
        raise FileNotFoundError(path)  # A store reads again if a writer has replaced it, or else explains.
    model = load_model(path)
    if name_of(model) != name:
        raise KSPDError(f"{path} is damaged. Restore it, or run `kspd index rebuild --model MODEL`.")
    return model


class IndexModel:
    """The model of one store. `given` is the one that the user named, which a store without a folder needs."""

    def __init__(self, store: Store, given: ModelSource | None, device: str | None) -> None:
        self.given = given
        self._store, self._device = store, device
        self._lock = threading.Lock()
        self._loaded: tuple[str, Runner] | None = None

    @property
    def is_available(self) -> bool:
        return bool(self._store.folder) or self.given is not None

    def load(self, name: str) -> PooledNet:
        """Load the model `name` afresh. Raises if it is damaged, or if the given one is another."""
        store = self._store
        if not self.is_available:
            raise KSPDError(f"{store.name} holds no model. Use --model to name the one that embedded its images.")
        if self.given is not None:
            model = model_of_embeddings(self.given, fingerprint_in(name))
            if name_of(model) != name:
                raise KSPDError(
                    f"That is not the model of {store.name}: its fingerprint is {fingerprint(model)}, "
                    f"and the index's is {fingerprint_in(name)}. "
                    "Give the run, the saved model or the index that the images were embedded with."
                )
        if store.folder:
            self.given = None  # It is checked only once, since a later rebuild may bring another model.
            model = kept_model(store.folder / name, name)
        return model

    def runner(self, name: str) -> Runner:
        """Return a runner of the model `name` for this process alone. It is loaded once, and then kept."""
        with self._lock:
            if self._loaded is None or self._loaded[0] != name:
                self._loaded = name, Runner.of(self.load(name), Processes.single(self._device))
            return self._loaded[1]
