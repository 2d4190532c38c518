"""Gives an index another search method or another model, while others go on using it.

A draft is filled beside the index, catches up with it, and takes its place. It keeps the model before, for a rollback.
"""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._console import ORIGIN, say, setting, some, warn
from .._data import Sample, scene_in
from .._distributed import Processes
from .._embedding import Runner, embed_samples
from .._errors import KSPDError, RequestError
from .._files import file_of
from .._models import ImageSize, ModelSource, PooledNet
from .building import (
    IMAGES_IN_A_COMMIT,
    Draft,
    Known,
    NoLongerDue,
    draw_views,
    facts_of,
    mirror,
    model_and_fit,
    runner_for,
)
from .given_queries import GivenQueries, keep_queries
from .head import FORMER_FIT, Fitted, Seen, due_refit, with_splits
from .history import AUTOMATIC, Change, Journal, history_of
from .model import FORMER_MODEL, IndexModel, copy_model, fingerprint_in, former_model, held_model, hold_model, is_own
from .naming import Calibrated
from .records import Record
from .store import DisturbedError, State, Store
from .sync import in_chunks
from .upkeep import recalibrate

_TRIES_TO_REPLACE = 5


class Succession(NamedTuple):
    """How a new model takes over.

    Attributes:
        present: What loads the index's present model.
        action, description, undoes: For the history.
        replaces: The name of the model that must still be the index's, if it matters.
        seen: What the new model may have learned from. The default is every image.
        fitted: The record of its fit, if the index has made that already.
        only_while: A refit's `due_refit`.
    """

    present: IndexModel
    action: str = "rebuild"
    description: str = "Rebuilt with another model"
    replaces: str | None = None
    seen: Seen | None = None
    fitted: Fitted | None = None
    undoes: str | None = None
    only_while: Fitted | None = None


def images_to_embed(store: Store, draft: Store | None, scratch: Path) -> dict[Path, list[Record]]:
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


def samples_of(store: Store, images: Mapping[Path, list[Record]]) -> list[Sample]:
    samples = [Sample(path, first.label, scene=scene_in(first.meta)) for path, (first, *_) in images.items()]
    return with_splits(store, samples)


def _image_in(record: Record) -> object:
    return record.id, record.digest or (record.path, record.stamp)


def _require_no_problems(problems: Sequence[str]) -> None:
    if problems:
        raise KSPDError(
            f"A new model must embed every image again, but: {some(problems)}. "
            "Nothing was changed. Restore these images, or remove them from the index with "
            "`kspd index remove` or `kspd index add --prune`."
        )


def _embed_into(draft: Draft, runner: Runner, images: Mapping[Path, list[Record]], known: Known) -> None:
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
    succession: Succession,
) -> None:
    """Do what `Index.rebuild` describes."""
    if source is None and image_size is not None:
        raise KSPDError("Another image size needs a new model. Name the backbone too, with --model.")
    settings, count = processes.from_main(store.read, facts_of, store)
    settings = replace(settings, preset=preset or settings.preset)

    with ExitStack() as stack:
        draft, scratch = (
            Draft(store, stack, succession.only_while),
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
        )
        alone = None
        if source is not None:
            images = processes.from_main(store.read, images_to_embed, store, None, scratch)
            samples = processes.from_main(store.read, samples_of, store, images)
            succession = succession._replace(seen=succession.seen or Seen.of(r for of in images.values() for r in of))
            model, fit = model_and_fit(source, image_size, samples)
            store.require_preset(settings.preset, count, model.embedding_size)
            runner, known = runner_for(draft, "rebuild", model, settings.preset, samples, fit, processes)
            if draft.holds_embeddings:
                images = processes.from_main(lambda: store.read(images_to_embed, store, draft.store, scratch))
            _embed_into(draft, runner, images, known)
            alone = Runner.of(runner.model, Processes(processes.device))
        else:
            store.require_preset(settings.preset, count, settings.dim)
            if processes.is_main:
                draft.claim("rebuild", settings.model)
                draft.store.create(settings)
        processes.from_main(_replace, store, draft, alone, scratch, succession)


def rollback(store: Store, present: IndexModel, processes: Processes, undone: Change | None = None) -> None:
    """Do what `Index.rollback` describes. If that is to undo a change, it must be the last change of the model."""

    def plan() -> tuple[PooledNet, Succession]:
        if not (former := former_model(store)):
            raise RequestError("The index keeps no earlier model. To switch to one, run `kspd index rebuild --model`.")
        name = store.state.settings.model
        last = next((change.id for change, _ in history_of(store) if "model" in change.details), None)
        if undone and undone.id != last:
            raise RequestError(f"The model before {undone.id} is no longer kept. `rollback` returns to the last one.")
        description = f"Rolled back to the model {fingerprint_in(former)[:8]}"
        model, fitted = held_model(store, former), Fitted.read(store, FORMER_FIT)
        fitted = fitted.from_now_on(store, model) if fitted else None
        return model, Succession(present, "rollback", description, name, Seen.read(store, former), fitted, last)

    model, succession = store.read(plan)
    rebuild(store, model, None, None, processes, succession)


def refit_if_outgrown(store: Store, processes: Processes) -> bool:
    """Fit the head again if that is due, and return whether all went well. The images are stored either way."""
    try:
        if due := processes.from_main(store.read, due_refit, store):
            say(f"The index has outgrown the {due.images:,} images that its head was fitted to, and fits it again.")
            succession = Succession(IndexModel(store, None, None), description="Fitted the head again", only_while=due)
            with setting(ORIGIN, AUTOMATIC):
                rebuild(store, due.backbone, None, due.image_size, processes, succession)
    except NoLongerDue:
        pass
    except KSPDError as error:
        if processes.count > 1:  # The others may not have met the error, and would wait for ever.
            raise KSPDError(f"The change is stored, but the head could not be fitted again. {error}") from error
        warn(f"The change is stored, but the index keeps its old head for now. {error}")
        return False
    return True


def _hand_over(store: Store, draft: Store, model: PooledNet, succession: Succession) -> None:
    """Give the draft the model to roll back to, and its own if it has no folder for that."""
    old, new = store.state.settings.model, draft.state.settings.model
    seen = Seen.read(store) if old == new else succession.seen
    documents: dict[str, bytes | None] = {Seen.name_for(new): seen.as_document() if seen else None}
    if succession.fitted:
        documents["fitted"] = succession.fitted.as_document()
    if not draft.folder and not is_own(new):
        hold_model(draft, model)
    former = former_model(store) if old == new else old
    if former and not copy_model(store, draft, former):
        try:
            hold_model(draft, succession.present.load(former))
        except (KSPDError, FileNotFoundError):  # It is damaged, it was never given, or it is a user's own module.
            former = None
    if former:
        documents |= {FORMER_MODEL: former.encode(), **store.documents("index", [Seen.name_for(former)])}
        fit = FORMER_FIT if old == new else "fitted"
        documents[FORMER_FIT] = store.documents("index", [fit]).get(fit)
    draft.put_documents("index", documents)


def _replace(store: Store, draft: Draft, runner: Runner | None, scratch: Path, succession: Succession) -> None:
    """Let the draft catch up with the store, and take its place. Writers wait only for the last catching up."""

    def catch_up() -> State:
        if succession.replaces not in (None, store.state.settings.model):
            raise RequestError("The index got another model meanwhile. Nothing was changed. Try again.")
        if runner:
            _embed_into(draft, runner, images_to_embed(store, draft.store, scratch), {})
        elif store.state.settings.model != draft.store.state.settings.model:
            raise KSPDError(f"{store.name} got another model meanwhile. Try again.")
        return mirror(store, draft.store, is_same_model=runner is None)

    def calibrate(runner: Runner) -> Calibrated:
        given = GivenQueries.read(store)
        if given and not given.is_synthetic:
            draft.store.write(keep_queries, draft.store, given.embedded_again(store, runner), {})
        draw_views(draft.store, runner)
        recalibrate(draft.store, "has a new model", like=Calibrated.read(store))
        return Calibrated.read(store)

    draft.store.read(draft.store.count)
    mirrored = store.read(catch_up)
    if runner:
        store.read(draft.store.write, _hand_over, store, draft.store, runner.model, succession)
    draft.store.optimize()
    calibrated = store.read(calibrate, runner) if runner else None
    for _ in range(_TRIES_TO_REPLACE):
        with suppress(DisturbedError), store.writing():
            if store.state != mirrored:
                mirrored = catch_up()
            if runner and Calibrated.read(store) != calibrated:
                calibrated = calibrate(runner)
            if runner and store.state.settings.model != draft.store.state.settings.model:
                with draft.store.writing():
                    journal = Journal(draft.store, succession.action, undoes=succession.undoes)
                    journal.describe(succession.description, model=store.state.settings.model)
                    journal.log()
            store.publish(draft.store, replacing=mirrored)
            return
    raise KSPDError(f"{store.name} keeps changing, so it was not replaced. Repeat the command when it is quieter.")
