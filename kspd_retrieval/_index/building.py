"""Builds, copies and rebuilds an index, in either store.

Each fills a draft, which no reader sees, and then publishes it under the index's name. A draft is stored as it grows,
so the same command continues it after a failure. Every process embeds, and only the main one writes.
"""

import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from .._console import progress, say, some, warn
from .._data import Sample, model_for, scene_in
from .._distributed import Processes
from .._embedding import UNFITTED, Chunk, Runner, embed_samples
from .._errors import KSPDError
from .._files import delete, file_of
from .._models import (
    DEFAULT_BACKBONE,
    ImageSize,
    ModelSource,
    PooledNet,
    load_model,
    model_of_embeddings,
    names_backbone,
    save_model,
)
from .given_queries import GivenQueries, keep_queries
from .head import HELD_BACK, Fit, Fitted, due_refit, hold_back, with_splits
from .listing import Listing
from .model import IndexModel, documents_of, fingerprint_in, kept_model, name_of, trained_labels
from .naming import Calibrated
from .records import Record
from .store import DisturbedError, Settings, State, Store, batches
from .sync import Sync, in_chunks
from .upkeep import recalibrate, suit_keypoints
from .verifying import Verifier
from .views import forget, keep_synthetic_queries, keep_views, queries_are_due

IMAGES_IN_A_COMMIT = 256
_TRIES_TO_REPLACE = 5


class _NoLongerDue(KSPDError):
    """Someone else gave the index a new model while a refit waited for the draft."""


class _Draft:
    """A draft of `store`, which only the main process has. Its methods return what can be sent to the others."""

    store: Store

    def __init__(self, of: Store, stack: ExitStack, only_while: Fitted | None = None) -> None:
        self._of, self._stack, self._only_while = of, stack, only_while

    def claim(self, *request: object) -> str | None:
        """Begin it, and return the name of its model if it continues an interrupted one."""
        self.store = self._stack.enter_context(self._of.drafting(json.dumps(request)))
        self._stack.push(self._discard_if_cheap)
        if self._only_while and self._of.read(due_refit, self._of) != self._only_while:
            raise _NoLongerDue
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
        if self.store.folder or fit:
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


def _model_for(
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


def _runner_for(
    draft: _Draft,
    request: object,
    model: PooledNet,
    preset: str,
    samples: Sequence[Sample],
    fit: Fit | None,
    processes: Processes,
) -> tuple[Runner, Mapping[Path, np.ndarray]]:
    """Begin a draft. Return the runner of its model, and the embeddings that fitting its head has already given."""
    interrupted = processes.from_main(draft.claim, request, name_of(model))
    known: Mapping[Path, np.ndarray] = {}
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


def _draw_views(draft: Store, runner: Runner) -> None:
    """`runner` has the draft's model."""
    alone, name = Runner.of(runner.model, Processes(runner.processes.device)), draft.read(_facts, draft)[0].model
    keep_views(draft, alone, name)
    if draft.read(queries_are_due, draft):
        keep_synthetic_queries(draft, alone, name)


def _finish(store: Store, draft: Store, runner: Runner | None = None) -> None:
    draft.optimize()
    if runner:
        _draw_views(draft, runner)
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
) -> PooledNet:
    """Do what `Index.build` describes, and return the index's model."""
    processes.from_main(_require_absent, store)
    fit = None
    if listing.vectors is None:
        model, fit = _model_for(source, image_size, listing.samples)
    elif image_size is not None:
        raise KSPDError(
            f"{listing.root} contains embeddings, so an image size has no effect. Leave the image size out."
        )
    else:
        model = model_of_embeddings(source, listing.vectors.fingerprint)
        listing.require_model(name_of(model))
    store.require_preset(preset, len(listing.samples), model.embedding_size)

    say(f"Indexing {len(listing.samples):,} images.")
    with ExitStack() as stack:
        draft = _Draft(store, stack)
        runner, known = _runner_for(draft, listing.name, model, preset, listing.samples, fit, processes)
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
            _finish(store, draft.store, None if listing.vectors else runner)

        pending = processes.from_main(plan)
        chunks: Iterable[Chunk] = embed_samples(runner, pending, [], known)
        if listing.vectors:
            chunks = listing.vectors.chunks(model.embedding_size)
        for samples, vectors in in_chunks(chunks, IMAGES_IN_A_COMMIT):
            if processes.is_main:
                draft.store.write(sync.put, samples, vectors)
                draft.holds_embeddings |= listing.vectors is None and len(samples) >= IMAGES_IN_A_COMMIT
        processes.from_main(finish)
    return runner.model


def _mirror(store: Store, draft: Store, is_same_model: bool) -> State:
    """Make the draft hold what the store holds. Under another model, it must already have every image's vector."""
    ids: set[str] = set()
    pictures: set[str] = set()
    verifies = Calibrated.read(store).verifies
    with draft.writing():
        had = {record.id: record for removed in (False, True) for page in draft.pages(removed) for record in page}
        had_pictures = {record.picture for record in had.values()} if is_same_model else set()
        for page in progress([*store.pages(), *store.pages(removed=True)], "Copying"):
            for name in {record.picture for record in page if record.picture}:
                pictures.add(name)
                if name not in had_pictures:
                    with suppress(FileNotFoundError):  # It is missing from the original too.
                        picture = store.picture(name)
                        draft.put_pictures({name: picture.read_bytes() if isinstance(picture, Path) else picture})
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
            {record.picture: None for record in had.values() if record.picture and record.picture not in pictures}
        )
        draft.put_documents("class", dict.fromkeys(draft.documents("class")) | store.documents("class"))
        forget(draft, list(had.values()))
        if (given := GivenQueries.read(store)) and (is_same_model or not given.is_synthetic):
            for names in batches(given.pictures, 64):
                draft.put_documents("calibration", store.documents("calibration", names))
        draft.put_documents("index", store.documents("index", [HELD_BACK]))
        if is_same_model:
            draft.put_documents("views", store.documents("views"))
            trained = json.dumps(trained_labels(store)).encode()
            draft.put_documents("index", store.documents("index") | {"trained": trained})
    return store.state


def _facts(store: Store) -> tuple[Settings, int]:
    return store.state.settings, store.count()


def copy(store: Store, model: IndexModel, target: Store, preset: str) -> None:
    _require_absent(target)
    settings, count = store.read(_facts, store)
    target.require_preset(preset, count, settings.dim)
    with ExitStack() as stack:
        draft = _Draft(target, stack)
        draft.claim(store.name, settings.model)
        if target.folder:
            draft.create(store.read(model.load, settings.model), preset)
        else:
            draft.store.create(replace(settings, preset=preset))
        if store.read(_mirror, store, draft.store, True).settings.model != settings.model:
            raise KSPDError(f"{store.name} got another model while it was being copied. Try again.")
        _finish(target, draft.store)


def _unembedded(store: Store, draft: Store | None, scratch: Path) -> dict[Path, list[Record]]:
    """Return the images whose vectors the draft lacks, by file. Pictures that are not files go to `scratch`."""
    images: dict[Path, list[Record]] = {}
    for page in store.pages():
        done = draft.read(draft.find, "id", [record.id for record in page]) if draft else []
        embedded = {_image_in(record) for record in done if not record.removed}
        for record in page:
            if _image_in(record) not in embedded:
                images.setdefault(store.file_of(record, scratch), []).append(record)
    _require_no_problems([f"{path} has gone" for path in images if not file_of(path).is_file()])
    return images


def _image_in(record: Record) -> object:
    return record.id, record.digest or (record.path, record.stamp)


def _require_no_problems(problems: Sequence[str]) -> None:
    if problems:
        raise KSPDError(
            f"A new model must embed every image again, but: {some(problems)}. "
            "Nothing was changed. Restore these images, or remove them from the index with "
            "`kspd index remove` or `kspd index add --prune`."
        )


def _embed_into(
    draft: _Draft, runner: Runner, images: Mapping[Path, list[Record]], known: Mapping[Path, np.ndarray]
) -> None:
    problems: list[str] = []
    chunks = embed_samples(
        runner, list(map(Sample, images)), problems, {path: known[path] for path in known.keys() & images}
    )
    for samples, vectors in in_chunks(chunks, IMAGES_IN_A_COMMIT):
        if runner.processes.is_main:
            records = [record for sample in samples for record in images[sample.path]]
            repeated = np.repeat(vectors, [len(images[sample.path]) for sample in samples], 0)
            draft.store.write(draft.store.put, records, repeated)
            draft.holds_embeddings |= len(samples) >= IMAGES_IN_A_COMMIT
        _require_no_problems(problems)
    _require_no_problems(problems)


def rebuild(
    store: Store,
    source: ModelSource | None,
    preset: str | None,
    image_size: ImageSize | None,
    processes: Processes,
    only_while: Fitted | None = None,
) -> PooledNet | None:
    """Do what `Index.rebuild` describes, and return the new model, if any. `only_while` is a refit's `due_refit`."""
    if source is None and image_size is not None:
        raise KSPDError("Another image size needs a new model. Name the backbone too, with --model.")
    settings, count = processes.from_main(store.read, _facts, store)
    settings = replace(settings, preset=preset or settings.preset)

    with ExitStack() as stack:
        draft, scratch = _Draft(store, stack, only_while), Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = alone = None
        if source is not None:
            images = processes.from_main(store.read, _unembedded, store, None, scratch)
            samples = [Sample(path, first.label, scene=scene_in(first.meta)) for path, (first, *_) in images.items()]
            model, fit = _model_for(source, image_size, processes.from_main(store.read, with_splits, store, samples))
            store.require_preset(settings.preset, count, model.embedding_size)
            runner, known = _runner_for(draft, "rebuild", model, settings.preset, samples, fit, processes)
            if draft.holds_embeddings:
                images = processes.from_main(lambda: store.read(_unembedded, store, draft.store, scratch))
            _embed_into(draft, runner, images, known)
            model = runner.model
            alone = Runner.of(model, Processes(processes.device))
        else:
            store.require_preset(settings.preset, count, settings.dim)
            if processes.is_main:
                draft.claim("rebuild", settings.model)
                draft.store.create(settings)
        processes.from_main(_replace, store, draft, alone, scratch)
    return model


def refit_if_outgrown(store: Store, processes: Processes) -> bool:
    """Fit the head again if that is due, and return whether all went well. The images are stored either way."""
    try:
        if due := processes.from_main(store.read, due_refit, store):
            say(f"The index has outgrown the {due.images:,} images that its head was fitted to, and fits it again.")
            rebuild(store, due.backbone, None, due.image_size, processes, due)
    except _NoLongerDue:
        pass
    except KSPDError as error:
        if processes.count > 1:  # The others may not have met the error, and would wait for ever.
            raise KSPDError(f"The change is stored, but the head could not be fitted again. {error}") from error
        warn(f"The change is stored, but the index keeps its old head for now. {error}")
        return False
    return True


def _replace(store: Store, draft: _Draft, runner: Runner | None, scratch: Path) -> None:
    """Let the draft catch up with the store, and take its place. Writers wait only for the last catching up."""

    def catch_up() -> State:
        if runner:
            _embed_into(draft, runner, _unembedded(store, draft.store, scratch), {})
        elif store.state.settings.model != draft.store.state.settings.model:
            raise KSPDError(f"{store.name} got another model meanwhile. Try again.")
        return _mirror(store, draft.store, is_same_model=runner is None)

    def calibrate(runner: Runner) -> Calibrated:
        given = GivenQueries.read(store)
        if given and not given.is_synthetic:
            draft.store.write(keep_queries, draft.store, given.embedded_again(store, runner), {})
        _draw_views(draft.store, runner)
        recalibrate(draft.store, "has a new model", like=Calibrated.read(store))
        return Calibrated.read(store)

    draft.store.read(draft.store.count)
    mirrored = store.read(catch_up)
    draft.store.optimize()
    calibrated = store.read(calibrate, runner) if runner else None
    for _ in range(_TRIES_TO_REPLACE):
        with suppress(DisturbedError), store.writing():
            if store.state != mirrored:
                mirrored = catch_up()
            if runner and Calibrated.read(store) != calibrated:
                calibrated = calibrate(runner)
            store.publish(draft.store, replacing=mirrored)
            return
    raise KSPDError(f"{store.name} keeps changing, so it was not replaced. Repeat the command when it is quieter.")
