"""Keeps, checks and loads the model that embeds an index's images. A store knows only its name."""

import json
import tempfile
import threading
import zlib
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from .._distributed import Processes
from .._embedding import Runner
from .._errors import KSPDError, RequestError
from .._models import (
    HELD_OUT,
    NO_MODEL,
    OWN,
    ModelSource,
    OwnModel,
    PooledNet,
    classes_in,
    fingerprint,
    load_model,
    model_of_embeddings,
    save_model,
)
from .._recognition import HeldOut
from .records import migrated_label
from .store import Store

NO_MODEL_NAME = f"model-{NO_MODEL}"
FORMER_MODEL = "former model"
_BYTES_IN_A_DOCUMENT = 2**26
_SAME_OUTPUT = 0.02  # The share by which an output may differ, since another processor rounds differently.


def has_no_model(store: Store) -> bool:
    return store.state.settings.model == NO_MODEL_NAME


def is_own(name: str) -> bool:
    """Whether it names a user's own module, which no store holds."""
    return fingerprint_in(name).startswith(OWN)


def name_of(model: PooledNet) -> str:
    return f"model-{fingerprint(model)}"


def fingerprint_in(name: str) -> str:
    return name.removeprefix("model-")


def documents_of(model: PooledNet) -> dict[str, bytes | None]:
    """Return what an index needs to know of its model without loading it: its classes, and its held-out predictions."""
    classes, content = model.classes or [], model.held_out
    try:
        brought = HeldOut.parse(content) if content else None
    except (ValueError, LookupError, OSError, EOFError, BadZipFile, zlib.error) as error:
        raise KSPDError(f"The model's {HELD_OUT} is damaged ({error}). Restore it, or delete it.") from error
    if not brought or brought.fingerprint != fingerprint(model):  # It may have been trained further since.
        content = None
    elif brought.evidence.is_learned.any():  # A model without a classifier has no `classes`.
        classes = list(brought.class_sizes)
    documents = {"trained": json.dumps(classes).encode(), "held out": content, "own size": None, "own probe": None}
    if isinstance(model, OwnModel):
        documents["own size"] = json.dumps(model.backbone.input_size[1:]).encode()
        documents["own probe"] = model.probe().numpy().astype("<f4").tobytes()
    return documents


def trained_labels(store: Store) -> list[str]:
    """Return the labels that the index's model was trained on. A migrated folder has them only in its model."""
    if document := store.documents("index", ["trained"]).get("trained"):
        return list(json.loads(document))
    return classes_in(store.folder / store.state.settings.model) if store.folder else []


def learned_classes(store: Store) -> set[str | None]:
    """Return those classes under their present labels."""
    labels = set(map(migrated_label, trained_labels(store)))
    present = store.renames() if labels else {}
    return {present.get(label, label) for label in labels}


def brought_evidence(store: Store) -> HeldOut | None:
    """Return the held-out predictions of the index's model, under the classes' present labels."""
    document = store.documents("index", ["held out"]).get("held out")
    return HeldOut.parse(document).renamed(store.renames()) if document else None


def kept_model(path: Path, name: str) -> PooledNet:
    if not path.is_dir():
        raise FileNotFoundError(path)  # A store reads again if a writer has replaced it, or else explains.
    model = load_model(path)
    if name_of(model) != name:
        raise KSPDError(f"{path} is damaged. Restore it, or run `kspd index rebuild --model MODEL`.")
    return model


def former_model(store: Store) -> str | None:
    """Return the name of the model that the store holds for a rollback."""
    return store.documents("index", [FORMER_MODEL]).get(FORMER_MODEL, b"").decode() or None


def _parts_of(store: Store, name: str) -> dict[str, str]:
    """Return the documents in which the store holds a model, each with the file that it is a part of."""
    return json.loads(store.documents("model", [name]).get(name, b"{}"))


def hold_model(store: Store, model: PooledNet) -> None:
    """Keep a model in documents: the one before the present, and in a store without a folder the present one too."""
    name, parts = name_of(model), dict[str, str]()
    with tempfile.TemporaryDirectory() as scratch:
        save_model(model, scratch)
        for file in sorted(Path(scratch).iterdir()):
            with file.open("rb") as stream:
                while content := stream.read(_BYTES_IN_A_DOCUMENT):
                    parts[part := f"{name} {len(parts)}"] = file.name
                    store.put_documents("model", {part: content})
    store.put_documents("model", {name: json.dumps(parts).encode()})


def copy_model(store: Store, draft: Store, name: str) -> bool:
    """Return whether the store holds that model."""
    if (parts := _parts_of(store, name)) and not _parts_of(draft, name):
        for part in (*parts, name):
            draft.put_documents("model", store.documents("model", [part]))
    return bool(parts)


def held_model(store: Store, name: str) -> PooledNet:
    with tempfile.TemporaryDirectory() as scratch:
        for part, file in _parts_of(store, name).items():
            with Path(scratch, Path(file).name).open("ab") as stream:
                stream.write(store.documents("model", [part]).get(part, b""))
        return kept_model(Path(scratch), name)


class IndexModel:
    """The model of one store.

    Attributes:
        given: The one that the user named, which a store without a folder needs.
        own: The user's own module, if the store is known to be of that.
    """

    def __init__(self, store: Store, given: ModelSource | None, device: str | None) -> None:
        self.given = given
        self.own: ModelSource | None = None
        self._store, self._device = store, device
        self._lock = threading.Lock()
        self._loaded: tuple[str, Runner] | None = None

    @property
    def is_available(self) -> bool:
        """Call it inside a block of the store."""
        return self._is_at_hand(self._store.state.settings.model) and not has_no_model(self._store)

    def use_own(self, module: ModelSource) -> None:
        """Forget the loaded runner too, since two modules can have one fingerprint."""
        with self._lock:
            self.own, self._loaded = module, None

    def _is_at_hand(self, name: str) -> bool:
        is_kept = self.own is not None if is_own(name) else self._store.folder or _parts_of(self._store, name)
        return bool(is_kept) or self.given is not None

    def _checked(self, source: ModelSource, name: str) -> PooledNet:
        own = self._store.documents("index", ["own size", "own probe"]) if is_own(name) else {}
        model = model_of_embeddings(source, fingerprint_in(name), json.loads(own.get("own size", "null")))
        if name_of(model) != name:
            raise KSPDError(
                f"That is not the model of {self._store.name}: its fingerprint is {fingerprint(model)}, "
                f"and the index's is {fingerprint_in(name)}. "
                "Give the run, the saved model or the index that the images were embedded with."
            )
        if isinstance(model, OwnModel) and "own probe" in own:
            stored = np.frombuffer(own["own probe"], "<f4")
            if np.linalg.norm(model.probe().numpy() - stored) > _SAME_OUTPUT * np.linalg.norm(stored):
                raise KSPDError(
                    f"That is not the model of {self._store.name}: it gives a test image another vector. "
                    "Give the module as it was when the images were embedded, or rebuild the index with this one."
                )
        return model

    def load(self, name: str) -> PooledNet:
        """Load the model `name` afresh. Raises if it is damaged, or if the given one is another."""
        store = self._store
        if name == NO_MODEL_NAME:
            raise RequestError("This index was built from vectors, and has no model to embed an image. Give vectors.")
        if is_own(name):
            if (source := self.given if self.own is None else self.own) is None:
                raise KSPDError(
                    f"{store.name} was built with a module of your own, which it cannot hold. "
                    "Open it in Python, with kr.Index.open(path, model=module)."
                )
            model = self._checked(source, name)
            self.own, self.given = model, None
            return model
        if not store.folder and _parts_of(store, name):  # A server may still name the model before it.
            return held_model(store, name)
        if not self._is_at_hand(name):
            raise KSPDError(f"{store.name} holds no model. Use --model to name the one that embedded its images.")
        if self.given is not None:
            model = self._checked(self.given, name)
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
