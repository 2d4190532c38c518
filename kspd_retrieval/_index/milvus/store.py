"""The `Store` for an index in a Milvus collection."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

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
from ..listing import Listing
from ..store import Store, model_name
from .catalogue import ANY_IMAGE, Facts, MilvusCatalogue, read_facts
from .collection import Collection
from .gallery import MilvusGallery
from .layout import FACTS, FORMAT_VERSION, IMAGES, MAX_DIM, fact_record

T = TypeVar("T")
_NOTES_FOR_A_SMALL_CHANGE = 64  # A small change repairs at most this many classes for others.
_VECTOR_INDEXES: dict[str, dict[str, Any]] = {
    "auto": {"index_type": "AUTOINDEX"},
    "exact": {"index_type": "FLAT"},
    "hnsw": {"index_type": "HNSW", "params": {"M": 32, "efConstruction": 200}},
}


class _ImageCount(NamedTuple):
    """The number of images at one revision. It is cached, since counting takes a call to Milvus."""

    revision: object
    images: int


def _is_finished(facts: Facts) -> bool:
    """Return whether the build or the copy that created the collection has completed."""
    return bool(facts.get("settings", {}).get("finished"))


class MilvusStore(Store[MilvusCatalogue]):
    """An index in Milvus. It stores only the model's fingerprint, so the user gives the model."""

    def __init__(self, address: str, device: str | None, model: ModelSource | None) -> None:
        self._collection = Collection(address)
        super().__init__(self._collection.address, device, model)
        self._count: _ImageCount | None = None

    def close(self) -> None:
        self._collection.close()

    def _catalogue(self, facts: Facts) -> MilvusCatalogue:
        revision = facts.get("revision")
        count = self._count
        if count is None or count.revision != revision:
            count = _ImageCount(revision, self._collection.count(IMAGES, ANY_IMAGE))
            self._count = count
        return MilvusCatalogue(self._collection, facts, count.images)

    def _finished_catalogue(self) -> MilvusCatalogue:
        facts = read_facts(self._collection)
        if not _is_finished(facts):
            raise KSPDError(f"{self.name} is not finished. If its build or copy has stopped, run that command again.")
        return self._catalogue(facts)

    def read(self, work: Callable[[MilvusCatalogue], T]) -> T:
        return work(self._finished_catalogue())

    @contextmanager
    def _changing(self, catalogue: MilvusCatalogue) -> Iterator[None]:
        """Send and publish the block's changes when it ends, and calibrate if that is due."""
        try:
            yield
            catalogue.send()
        except BaseException:
            # The images that were already sent cannot be undone, so their classes are updated.
            with suppress(KSPDError):
                catalogue.require_claim()
                catalogue.publish()
            raise
        calibrate_if_due(catalogue, MilvusGallery.of)
        catalogue.publish()

    @contextmanager
    def writing(self, bulk: bool = False, patience: float | None = None) -> Iterator[MilvusCatalogue]:
        catalogue = self._finished_catalogue()
        if bulk:
            catalogue.classes.adopt_notes(limit=None, any_age=True)
        else:
            catalogue.classes.adopt_notes(limit=_NOTES_FOR_A_SMALL_CHANGE, any_age=False)
        with self._changing(catalogue):
            yield catalogue

    def _require_unfinished(self) -> Facts:
        """Raise if a finished index has this name, and return the facts of any unfinished one."""
        if not self._collection.exists():
            return {}
        facts = read_facts(self._collection)
        if _is_finished(facts):
            raise KSPDError(f"{self.name} already exists. Choose another name, or use `kspd index add`.")
        return facts

    def _create_collection(self, dim: int, preset: str, trained: Iterable[str]) -> None:
        """Create an empty collection, in place of any unfinished one."""
        if self._collection.exists():
            self._collection.drop()
        self._collection.create(dim, _VECTOR_INDEXES[preset])
        zeros = np.zeros(dim)
        records = [fact_record("trained", [label], label, zeros) for label in trained]
        self._collection.upsert(FACTS, records)

    def _store_settings(self, settings: dict[str, Any]) -> None:
        record = fact_record("settings", [], settings, np.zeros(settings["dim"]))
        self._collection.upsert(FACTS, [record])

    @contextmanager
    def _filling(self, settings: dict[str, Any], trained: Iterable[str]) -> Iterator[MilvusCatalogue]:
        """Yield the catalogue of a new index, and mark the index as finished when the block ends.

        An interrupted build with the same `settings` is continued. Any other unfinished collection
        of this name is dropped.

        Args:
            settings: Has `model`, `dim`, `preset` and `data`. `data` identifies the DATA of a
                build, and is None for a copy.
            trained: The classes that the model was trained on.
        """
        settings = settings | {"format_version": FORMAT_VERSION}
        if settings["dim"] > MAX_DIM:
            raise KSPDError(f"Milvus takes vectors of up to {MAX_DIM:,} values. Train with a smaller model.embed_dim.")
        is_build = settings["data"] is not None
        interrupted = self._require_unfinished().get("settings", {})
        has_same_settings = settings.items() <= interrupted.items()
        if is_build and has_same_settings:
            say("Continuing an interrupted build.")
        else:
            self._create_collection(settings["dim"], settings["preset"], trained)

        # A new claim stops any other command that is filling this collection. See `require_claim`.
        settings["claim"] = uuid.uuid4().hex
        self._store_settings(settings)
        self._count = None
        catalogue = self._catalogue(read_facts(self._collection) | {"settings": settings})
        catalogue.classes.adopt_notes(limit=None, any_age=True)
        with self._changing(catalogue):
            yield catalogue

        catalogue.require_claim()
        if is_build and not catalogue.settings.count:
            self._collection.drop()
            raise KSPDError("None of the images could be read, so no index was built.")
        self._store_settings(settings | {"finished": True})

    @contextmanager
    def creating(
        self, like: Settings, trained: Iterable[str], model_of: Callable[[], PooledNet]
    ) -> Iterator[MilvusCatalogue]:
        require_choice("preset for Milvus", like.preset, _VECTOR_INDEXES)
        settings = {"model": like.model, "dim": like.dim, "preset": like.preset, "data": None}
        with self._filling(settings, trained) as catalogue:
            yield catalogue

    def build(
        self, listing: Listing, model: ModelSource | None, preset: str, image_size: int | None, processes: Processes
    ) -> None:
        require_choice("preset for Milvus", preset, _VECTOR_INDEXES)
        processes.from_main(self._require_unfinished)
        net = adding.model_to_build_with(listing, model, image_size)
        runner = Runner.of(net, processes)
        say(f"Indexing {len(listing.samples):,} images.")

        known: dict[Path, np.ndarray] = {}
        if listing.vectors is None and names_backbone(model):
            # The collection cannot keep the fitted model, so it is saved in the working directory.
            folder = Path(f"{self._collection.name}-model")
            processes.from_main(lambda: require_unused(folder, f", or build with --model {folder}"))
            known = fit_to_collection(runner, listing.samples)
            processes.from_main(lambda: save_model(net, folder))
            say(f"The model that was fitted to these images is in {folder}. Give it to the other commands as --model.")

        settings = {
            "model": model_name(net),
            "dim": net.embedding_size,
            "preset": preset,
            "data": repr(listing.source),
        }
        trained = net.classes or []
        adding.add(
            writing=lambda: self._filling(settings, trained),
            listing=listing,
            prune=True,  # Images may have left DATA since an interrupted attempt.
            processes=processes,
            runner_of=lambda _: runner,
            known=known,
        )
        self.given_model = net

    def rebuild(
        self, model: ModelSource | None, preset: str | None, image_size: int | None, processes: Processes
    ) -> None:
        raise KSPDError(
            "An index in Milvus cannot be rebuilt in place. Make another collection: with "
            "`kspd index copy` for another preset, or with `kspd index build` for another model."
        )

    def gallery(self, catalogue: MilvusCatalogue, only: Filter | None = None) -> MilvusGallery:
        return MilvusGallery.of(catalogue, only)

    def search_facts(self, catalogue: MilvusCatalogue) -> dict[str, Any]:
        preset = catalogue.settings.preset
        return {"preset": preset, "recall": 1.0 if preset == "exact" else None}

    def load_model(self, name: str) -> PooledNet:
        if self.given_model is None:
            raise KSPDError(f"{self.name} holds no model. Use --model to name the one that embedded its images.")
        return self.checked_given_model(name)

    def check_model(self, name: str) -> None:
        if self.given_model is not None:
            self.runner(name)
