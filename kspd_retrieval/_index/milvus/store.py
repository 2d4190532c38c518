"""An index in a Milvus collection: making it, reading it and changing it."""

import uuid
from collections.abc import Callable, Iterator
from collections.abc import Collection as Many
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..._console import say
from ..._distributed import Processes
from ..._embedding import Runner, fit_to_collection
from ..._errors import KSPDError, require_choice
from ..._files import require_unused
from ..._models import ModelSource, PooledNet, names_backbone, save_model
from .. import adding
from ..calibrating import calibrate_if_due
from ..catalogue import Settings
from ..filters import Filter
from ..items import Listing
from ..store import Store, model_name
from .catalogue import ANY_IMAGE, Facts, MilvusCatalogue, read_facts
from .collection import Collection
from .gallery import MilvusGallery
from .layout import FACTS, FORMAT_VERSION, IMAGES, MAX_DIM, fact_record

T = TypeVar("T")
_NOTES_ADOPTED = 64
_INDEXES: dict[str, dict[str, Any]] = {
    "auto": {"index_type": "AUTOINDEX"},
    "exact": {"index_type": "FLAT"},
    "hnsw": {"index_type": "HNSW", "params": {"M": 32, "efConstruction": 200}},
}


class MilvusStore(Store[MilvusCatalogue]):
    """The collection holds the model's fingerprint, and each process brings the model."""

    def __init__(self, address: str, device: str | None, model: ModelSource | None) -> None:
        self._collection = Collection(address)
        super().__init__(self._collection.address, device, model)
        self._counted: tuple[object, int] | None = None

    def close(self) -> None:
        self._collection.close()

    def _catalogue(self, facts: Facts) -> MilvusCatalogue:
        counted = self._counted
        if counted is None or counted[0] != facts.get("revision"):
            counted = self._counted = facts.get("revision"), self._collection.count(IMAGES, ANY_IMAGE)
        return MilvusCatalogue(self._collection, facts, counted[1])

    def _finished(self) -> MilvusCatalogue:
        facts = read_facts(self._collection)
        if not facts.get("settings", {}).get("finished"):
            raise KSPDError(f"{self.name} is not finished. If its build or copy has stopped, give that command again.")
        return self._catalogue(facts)

    def read(self, work: Callable[[MilvusCatalogue], T]) -> T:
        return work(self._finished())

    @contextmanager
    def _changing(self, catalogue: MilvusCatalogue) -> Iterator[MilvusCatalogue]:
        try:
            yield catalogue
            catalogue.send()
        except BaseException:
            with suppress(KSPDError):  # What was sent stays, so its classes must follow.
                catalogue.require_claim()
                catalogue.publish()
            raise
        calibrate_if_due(catalogue, MilvusGallery.of)
        catalogue.publish()

    @contextmanager
    def writing(self, bulk: bool = False, patience: float | None = None) -> Iterator[MilvusCatalogue]:
        catalogue = self._finished()
        catalogue.classes.adopt_notes(None if bulk else _NOTES_ADOPTED, any_age=bulk)
        with self._changing(catalogue):
            yield catalogue

    def _require_unfinished(self) -> Facts:
        """Returns what an interrupted build or copy has left."""
        if not self._collection.exists():
            return {}
        facts = read_facts(self._collection)
        if facts.get("settings", {}).get("finished"):
            raise KSPDError(f"{self.name} already exists. Choose another name, or use `kspd index add`.")
        return facts

    @contextmanager
    def _filling(self, settings: dict[str, Any], trained: Many[str]) -> Iterator[MilvusCatalogue]:
        """A collection that was begun with the same `settings` is gone on with. Any other unfinished one is dropped."""
        settings, zeros = settings | {"format_version": FORMAT_VERSION}, np.zeros(settings["dim"])
        if settings["dim"] > MAX_DIM:
            raise KSPDError(f"Milvus takes vectors of up to {MAX_DIM:,} values. Train with a smaller model.embed_dim.")
        begun = self._require_unfinished().get("settings", {})
        if settings.items() <= begun.items() and settings["data"] is not None:
            say("Going on with an interrupted build.")
        else:
            if self._collection.exists():
                self._collection.drop()
            self._collection.create(settings["dim"], _INDEXES[settings["preset"]])
            self._collection.upsert(FACTS, [fact_record("trained", [label], label, zeros) for label in trained])
        settings["claim"] = uuid.uuid4().hex
        self._collection.upsert(FACTS, [fact_record("settings", [], settings, zeros)])
        self._counted = None
        catalogue = self._catalogue(read_facts(self._collection) | {"settings": settings})
        catalogue.classes.adopt_notes(None, any_age=True)
        with self._changing(catalogue):
            yield catalogue
        catalogue.require_claim()
        if settings["data"] is not None and not catalogue.settings.count:
            self._collection.drop()
            raise KSPDError("None of the images could be read, so no index was built.")
        self._collection.upsert(FACTS, [fact_record("settings", [], settings | {"finished": True}, zeros)])

    @contextmanager
    def creating(
        self, like: Settings, trained: Many[str], model_of: Callable[[], PooledNet]
    ) -> Iterator[MilvusCatalogue]:
        require_choice("preset for Milvus", like.preset, _INDEXES)
        with self._filling({"model": like.model, "dim": like.dim, "preset": like.preset, "data": None}, trained) as new:
            yield new

    def build(
        self, listing: Listing, model: ModelSource | None, preset: str, image_size: int | None, processes: Processes
    ) -> None:
        require_choice("preset for Milvus", preset, _INDEXES)
        processes.from_main(self._require_unfinished)
        net = adding.model_to_build_with(listing, model, image_size)
        runner, known = Runner.of(net, processes), {}
        say(f"Indexing {len(listing.samples):,} images.")
        if listing.vectors is None and names_backbone(model):
            folder = Path(f"{self._collection.name}-model")
            processes.from_main(lambda: require_unused(folder, f", or build with --model {folder}"))
            known = fit_to_collection(runner, listing.samples)
            processes.from_main(lambda: save_model(net, folder))
            say(f"The model that was fitted to these images is in {folder}. Give it to the other commands as --model.")
        settings = {"model": model_name(net), "dim": net.embedding_size, "preset": preset, "data": repr(listing.source)}
        trained = net.classes or []
        adding.add(lambda: self._filling(settings, trained), listing, True, processes, lambda _: runner, known)
        self.given_model = net

    def rebuild(
        self, model: ModelSource | None, preset: str | None, image_size: int | None, processes: Processes
    ) -> None:
        raise KSPDError(
            "An index in Milvus is not rebuilt in place. Make another collection: with `kspd index copy` for "
            "another preset, or with `kspd index build` for another model."
        )

    def gallery(self, catalogue: MilvusCatalogue, only: Filter | None = None) -> MilvusGallery:
        return MilvusGallery.of(catalogue, only)

    def search_facts(self, catalogue: MilvusCatalogue) -> dict[str, Any]:
        preset = catalogue.settings.preset
        return {"preset": preset, "recall": 1.0 if preset == "exact" else None}

    def load_model(self, name: str) -> PooledNet:
        if self.given_model is None:
            raise KSPDError(f"{self.name} holds no model. Name the one that its images were embedded with: --model.")
        return self.checked_given_model(name)

    def check_model(self, name: str) -> None:
        if self.given_model is not None:
            self.runner(name)
