"""Builds and copies an index, in either store.

Each fills a draft, which no reader sees, and then publishes it under the index's name. A draft is stored as it grows,
so the same command continues it after a failure. Every process embeds, and only the main one writes.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from .._console import progress, say, warn
from .._data import Sample, model_for
from .._distributed import Processes
from .._embedding import UNFITTED, Runner, embed_samples
from .._errors import KSPDError
from .._files import delete
from .._models import (
    DEFAULT_BACKBONE,
    NO_MODEL,
    ImageSize,
    ModelSource,
    PooledNet,
    load_model,
    model_of_embeddings,
    names_backbone,
    save_model,
)
from .given_queries import GivenQueries
from .head import HELD_BACK, Fit, Fitted, Seen, due_refit, hold_back
from .history import mirror_history, pictures
from .listing import Listing
from .model import (
    NO_MODEL_NAME,
    IndexModel,
    copy_model,
    documents_of,
    fingerprint_in,
    former_model,
    is_own,
    kept_model,
    name_of,
    trained_labels,
)
from .naming import Calibrated
from .store import Settings, State, Store, batches
from .sync import Sync, in_chunks
from .upkeep import recalibrate, suit_keypoints
from .verifying import MOST_JUDGED, Verifier, note_studio_pictures
from .views import forget, keep_synthetic_queries, keep_views, queries_are_due

IMAGES_IN_A_COMMIT = 256

Known = Mapping[Path, np.ndarray]
"""Embeddings that need not be computed again."""


class NoLongerDue(KSPDError):
    """Someone else gave the index a new model while a refit waited for the draft."""


class Draft:
    """A draft of `store`, which only the main process has. Its methods return what can be sent to the others."""

    store: Store

    def __init__(self, of: Store, stack: ExitStack, only_while: Fitted | None = None) -> None:
        self._of, self._stack, self._only_while = of, stack, only_while

    def claim(self, *request: object) -> str | None:
        """Begin it, and return the name of its model if it continues an interrupted one."""
        self.store = self._stack.enter_context(self._of.drafting(json.dumps(request)))
        self._stack.push(self._discard_if_cheap)
        if self._only_while and self._of.read(due_refit, self._of) != self._only_while:
            raise NoLongerDue
        if not self.store.exists():
            return None
        with self.store.reading():
            say(f"Continuing where an interrupted run stopped, with {self.store.count():,} images done.")
            return self.store.state.settings.model

    def _discard_if_cheap(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KSPDError):
            with suppress(KSPDError):
                if not self.holds_embeddings:
                    self.store.discard()

    holds_embeddings = False  # Whether it has enough of them to be worth continuing.

    def _model_folders(self, name: str) -> list[Path]:
        """A store without a folder cannot keep a model that was fitted for it, so that goes to the working folder."""
        if self.store.folder:
            return [self.store.folder / name]
        stem = f"{self._of.name.rpartition('/')[2]}-model"
        return [Path(stem), Path(f"{stem}-{fingerprint_in(name)[:8]}")]

    def folder_with(self, name: str) -> Path | None:
        for folder in self._model_folders(name):
            with suppress(FileNotFoundError, KSPDError):
                kept_model(folder, name)
                return folder.absolute()
        return None

    def create(self, model: PooledNet, preset: str, samples: Sequence[Sample] = (), fit: Fit | None = None) -> None:
        name = name_of(model)
        if (self.store.folder or fit) and not is_own(name):
            if not (folder := self.folder_with(name)):
                folder = next(
                    (path for path in self._model_folders(name) if not path.exists()), self._model_folders(name)[-1]
                )
                delete(folder)
                save_model(model, folder)
            if not self.store.folder:
                say(
                    f"The model that was fitted to these images is in {folder}. "
                    "Give it to the other commands as --model."
                )
        self.store.create(Settings(name, model.embedding_size, preset))
        documents = documents_of(model)
        if fitted := Fitted.of(model, samples, fit):
            documents["fitted"] = fitted.as_document()
        self.store.write(self.store.put_documents, "index", documents)

    def create_without_model(self, dim: int, preset: str) -> None:
        self.store.create(Settings(NO_MODEL_NAME, dim, preset))
        self.store.write(self.store.put_documents, "index", {"trained": b"[]"})


def model_and_fit(
    source: ModelSource | None, image_size: ImageSize | None, samples: Sequence[Sample]
) -> tuple[PooledNet, Fit | None]:
    """Load a copy of MODEL. For a plain backbone, also return the fit that its head needs."""
    model = model_for(source, samples, image_size)
    if not names_backbone(source):
        return model, None
    name = str(source or DEFAULT_BACKBONE)
    if name.startswith("local-dir:"):  # A later refit may run in another folder.
        name = f"local-dir:{Path(name.removeprefix('local-dir:')).absolute()}"
    return model, Fit(name, image_size, samples)


def runner_for(
    draft: Draft,
    request: object,
    model: PooledNet,
    preset: str,
    samples: Sequence[Sample],
    fit: Fit | None,
    processes: Processes,
) -> tuple[Runner, Known]:
    """Begin a draft. Return the runner of its model, and the embeddings that fitting its head has already given."""
    interrupted = processes.from_main(draft.claim, request, name_of(model))
    known: Known = {}
    if fit and interrupted and (folder := processes.from_main(draft.folder_with, interrupted)):
        model = load_model(folder)
    elif fit:
        model, known = fit.run(model, processes)
    elif model.is_unfitted:
        warn(UNFITTED)
    runner = Runner.of(model, processes)
    processes.from_main(draft.create, model, preset, samples, fit)
    draft.holds_embeddings = interrupted is not None
    return runner, known


def _require_absent(store: Store) -> None:
    if store.exists():
        raise KSPDError(
            f"{store.name} is already an index, and nothing was changed. Use `kspd index add` to add images to it, "
            "or `kspd index rebuild --model` to give it another model. Or choose another name."
        )


def draw_views(draft: Store, runner: Runner) -> None:
    """`runner` has the draft's model."""
    alone, name = Runner.of(runner.model, Processes(runner.processes.device)), draft.read(facts_of, draft)[0].model
    keep_views(draft, alone, name)
    if draft.read(queries_are_due, draft):
        keep_synthetic_queries(draft, alone, name)


def _note_what_is_seen(draft: Store) -> None:
    seen = Seen.of(record for page in draft.pages() for record in page)
    draft.put_documents("index", {Seen.name_for(draft.state.settings.model): seen.as_document()})


def _finish(store: Store, draft: Store, runner: Runner | None = None) -> None:
    draft.optimize()
    if runner:
        note_studio_pictures(draft, draft.read(lambda: [record.id for record in draft.sample(MOST_JUDGED + 1)]))
        draw_views(draft, runner)
    with draft.reading():
        needs_calibrating = not Calibrated.read(draft).generation and draft.count_classes()
    if needs_calibrating:
        recalibrate(draft)
    elif runner:  # The build may have been interrupted while it stored keypoints.
        suit_keypoints(draft, Verifier(draft), verified_before=False)
    store.publish(draft)


def build(
    store: Store,
    listing: Listing,
    source: ModelSource | None,
    preset: str,
    image_size: ImageSize | None,
    processes: Processes,
    known: Known | None = None,
) -> PooledNet | None:
    """Do what `Index.build` describes, and return the index's model, if it has one."""
    processes.from_main(_require_absent, store)
    model = fit = runner = None
    if listing.vectors is None:
        model, fit = model_and_fit(source, image_size, listing.samples)
    elif image_size is not None:
        raise KSPDError(
            f"{listing.root} contains embeddings, so an image size has no effect. Leave the image size out."
        )
    elif listing.vectors.fingerprint != NO_MODEL or source is not None:
        model = model_of_embeddings(source, listing.vectors.fingerprint)
        listing.require_model(name_of(model))
    dim = model.embedding_size if model else listing.vectors.dim  # type: ignore[union-attr]
    store.require_preset(preset, len(listing.samples), dim)

    say(f"Indexing {len(listing.samples):,} {'images' if model else 'vectors'}.")
    with ExitStack() as stack:
        draft = Draft(store, stack)
        if model:
            runner, of_the_fit = runner_for(draft, listing.name, model, preset, listing.samples, fit, processes)
            known = known or of_the_fit
        else:
            processes.from_main(draft.claim, listing.name, dim)
            processes.from_main(draft.create_without_model, dim, preset)
        sync = Sync(draft.store if processes.is_main else store, listing, overwrite=True)

        def plan() -> list[Sample]:
            with draft.store.writing():
                pending = sync.plan()
                hold_back(draft.store, listing.samples)
                sync.plan_to_drop_the_rest()  # Images may have left DATA since an interrupted run.
                sync.edit()
            return pending

        def finish() -> None:
            draft.store.write(sync.finish)
            if not draft.store.read(draft.store.count):
                raise KSPDError(f"None of the images in {listing.root} could be read, so no index was built.")
            draft.store.write(_note_what_is_seen, draft.store)
            _finish(store, draft.store, None if listing.vectors else runner)

        pending = processes.from_main(plan)
        chunks = listing.vectors.chunks(dim) if listing.vectors else embed_samples(runner, pending, [], known or {})  # type: ignore[arg-type]
        for samples, vectors in in_chunks(chunks, IMAGES_IN_A_COMMIT):
            if processes.is_main:
                draft.store.write(sync.put, samples, vectors)
                draft.holds_embeddings |= listing.vectors is None and len(samples) >= IMAGES_IN_A_COMMIT
        processes.from_main(finish)
    return runner.model if runner else None


def mirror(store: Store, draft: Store, is_same_model: bool) -> State:
    """Make the draft hold what the store holds. Under another model, it must already have every image's vector."""
    ids: set[str] = set()
    used: set[str] = set()
    verifies = Calibrated.read(store).verifies
    with draft.writing():
        had = {record.id: record for removed in (False, True) for page in draft.pages(removed) for record in page}
        had_pictures = {record.picture for record in had.values()} if is_same_model else set()
        for page in progress([*store.pages(), *store.pages(removed=True)], "Copying"):
            names = {record.picture for record in page if record.picture}
            used |= names
            for name, content in pictures(store, {name for name in names if name not in had_pictures}):
                draft.put_pictures({name: content})
            ids.update(record.id for record in page)
            changed = [record for record in page if had.get(record.id) != record]
            if is_same_model:
                for digests in batches({each.digest for each in changed if each.digest and verifies}, 128):
                    draft.put_documents("keypoints", store.documents("keypoints", digests))
                draft.put(page, store.vectors([record.id for record in page]))
            elif page[0].removed:  # An image is embedded again when it is brought back.
                draft.put(changed, np.zeros((len(changed), draft.state.settings.dim), np.float32))
            else:
                draft.put(changed)
        draft.delete(had.keys() - ids)
        draft.put_pictures(
            {record.picture: None for record in had.values() if record.picture and record.picture not in used}
        )
        for kind in ("class", "former", "studio"):
            draft.put_documents(kind, dict.fromkeys(draft.documents(kind)) | store.documents(kind))
        mirror_history(store, draft)
        forget(draft, list(had.values()))
        if (given := GivenQueries.read(store)) and (is_same_model or not given.is_synthetic):
            for digests in batches(given.pictures, 64):
                draft.put_documents("calibration", store.documents("calibration", digests))
        draft.put_documents("index", store.documents("index", [HELD_BACK]))
        if is_same_model:
            draft.put_documents("views", store.documents("views"))
            for name in filter(None, [former_model(store), None if draft.folder else store.state.settings.model]):
                copy_model(store, draft, name)
            trained = json.dumps(trained_labels(store)).encode()
            draft.put_documents("index", store.documents("index") | {"trained": trained})
    return store.state


def facts_of(store: Store) -> tuple[Settings, int]:
    return store.state.settings, store.count()


def copy(store: Store, model: IndexModel, target: Store, preset: str) -> None:
    _require_absent(target)
    settings, count = store.read(facts_of, store)
    target.require_preset(preset, count, settings.dim)
    with ExitStack() as stack:
        draft = Draft(target, stack)
        draft.claim(store.name, settings.model)
        if target.folder and settings.model != NO_MODEL_NAME and not is_own(settings.model):
            draft.create(store.read(model.load, settings.model), preset)
        else:
            draft.store.create(replace(settings, preset=preset))
        if store.read(mirror, store, draft.store, True).settings.model != settings.model:
            raise KSPDError(f"{store.name} got another model while it was being copied. Try again.")
        _finish(target, draft.store)
