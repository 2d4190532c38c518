"""Building an index, adding to it and rebuilding it. Every process embeds; the main one writes."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from .._console import say, some, warn
from .._data import Sample
from .._distributed import Processes
from .._embedding import Chunk, Runner, embed_samples, fit_to_collection
from .._errors import KSPDError
from .._files import delete, require_unused, write_text
from .._models import CATALOGUE, ModelSource, best_model, fingerprint, names_backbone, own_model
from .calibrating import calibrate_if_due
from .catalogue import Catalogue, Settings, create_catalogue, transaction
from .items import Changes, Listing, Update
from .own_model import replace_model, require_same_model, store_model, stored_model
from .presets import empty_index
from .snapshot import write_snapshot
from .writing import LOCK, locked, sweep, writing

_REQUEST = "request.json"
_IMAGES_IN_A_COMMIT = 256


class _Writer:
    """The main process's part of a change. Its methods return only what can be sent to the others."""

    catalogue: Catalogue
    update: Update

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack

    def begin(self, folder: Path) -> Settings:
        self.catalogue = self.stack.enter_context(writing(folder))
        return self.catalogue.settings

    def plan(self, listing: Listing) -> list[Sample]:
        self.update = Update(self.catalogue, listing)
        if listing.vectors is None:
            return self.update.plan()
        require_same_model(listing.vectors, self.catalogue.settings.model)
        for chunk in listing.vectors.chunks(self.catalogue.settings.dim):
            self.update.put(*chunk)
        return []


def add(
    folder: Path, listing: Listing, prune: bool, processes: Processes, runner_of: Callable[[str], Runner]
) -> Changes:
    with ExitStack() as stack:
        writer, skipped = _Writer(stack), list[str]()
        model = processes.from_main(lambda: writer.begin(folder)).model
        if pending := processes.from_main(lambda: writer.plan(listing)):
            for chunk in embed_samples(runner_of(model), pending, skipped):
                if processes.is_main:
                    writer.update.put(*chunk)

        def finish() -> Changes:
            if prune:
                writer.update.prune()
            writer.update.changes.skipped = skipped
            labelled = listing.columns or any(sample.label for sample in listing.samples)
            if writer.update.changes.added and not labelled and next(writer.catalogue.items("label > ''"), None):
                warn("The new images have no label, so they name no query. Add them again with --label to give one.")
            stack.close()
            return writer.update.changes

        return processes.from_main(finish)


def _claim(staging: Path, request: dict[str, str], stack: ExitStack) -> str | None:
    """Take the folder in which the index is built. Returns the model's name there, if the same build had begun."""
    staging.mkdir(parents=True, exist_ok=True)
    stack.enter_context(locked(staging, patience=0))
    if (staging / _REQUEST).is_file() and json.loads((staging / _REQUEST).read_bytes()) == request:
        with transaction(staging) as catalogue:
            say(f"Going on with an interrupted build, which has {catalogue.settings.count:,} images.")
            return catalogue.settings.model
    for path in sorted(staging.iterdir(), key=lambda path: path.name != _REQUEST):
        if path.name != LOCK:
            delete(path)
    return None


def _in_commits(chunks: Iterable[Chunk], catalogue: Catalogue) -> Iterator[Chunk]:
    committed = catalogue.settings.count
    for chunk in chunks:
        yield chunk
        if catalogue.settings.count - committed >= _IMAGES_IN_A_COMMIT:
            catalogue.commit()
            committed = catalogue.settings.count


def build(
    folder: Path,
    listing: Listing,
    source: ModelSource | None,
    preset: str,
    image_size: int | None,
    processes: Processes,
) -> None:
    """Build in a hidden folder beside `folder`, which a later call with the same DATA and MODEL goes on in."""
    remedy = ", or use `kspd index add`" if (folder / CATALOGUE).exists() else ""
    processes.from_main(lambda: require_unused(folder, remedy))
    if (place := folder.resolve()).is_mount():
        raise KSPDError(f"{folder} is a mount point, which a finished index cannot replace. Name a folder inside it.")
    if listing.vectors is not None and image_size is not None:
        raise KSPDError(f"{listing.vectors.file} holds vectors, which have no image size. Leave that out.")
    model = best_model(source, image_size) if listing.vectors is None else own_model(source)
    empty_index(preset, len(listing.samples), model.embedding_size)
    request = {"data": repr(listing.source), "model": fingerprint(model)}
    if listing.vectors is not None:
        require_same_model(listing.vectors, f"model-{request['model']}")
    staging = place.with_name(f".{place.name}.building")

    with ExitStack() as stack:
        writer, known = _Writer(stack), dict[Path, np.ndarray]()
        begun = processes.from_main(lambda: _claim(staging, request, stack))
        runner = Runner.of(stored_model(staging, begun) if begun else model, processes)

        def begin() -> list[Sample]:
            if not begun:
                create_catalogue(
                    staging, Settings(store_model(model, staging), model.embedding_size, preset, str(folder))
                )
                write_text(staging / _REQUEST, json.dumps(request))
            writer.catalogue = stack.enter_context(transaction(staging))
            writer.catalogue.upgrade()
            writer.catalogue.settings.preset = preset
            return writer.plan(listing)

        def finish() -> None:
            if begun:
                writer.update.prune(everything=True)
            if not writer.catalogue.settings.count:
                raise KSPDError(f"None of the images in {listing.root} could be read, so no index was built.")
            write_snapshot(writer.catalogue)
            calibrate_if_due(writer.catalogue)
            writer.catalogue.commit()
            sweep(staging)
            stack.close()
            require_unused(folder)
            if place.is_dir():
                place.rmdir()
            staging.rename(place)
            delete(folder / _REQUEST)

        say(f"Indexing {len(listing.samples):,} images.")
        try:
            if not begun and listing.vectors is None and names_backbone(source):
                known = fit_to_collection(runner, listing.samples)
            chunks = embed_samples(runner, processes.from_main(begin), [], known)
            for chunk in _in_commits(chunks, writer.catalogue) if processes.is_main else chunks:
                if processes.is_main:
                    writer.update.put(*chunk)
            processes.from_main(finish)
        except KSPDError:
            # A refusal leaves nothing behind, unless there is work worth going on from.
            if processes.is_main and (listing.vectors is not None or len(listing.samples) < _IMAGES_IN_A_COMMIT):
                stack.close()
                delete(staging)
            raise


def rebuild(
    folder: Path, source: ModelSource | None, preset: str | None, image_size: int | None, processes: Processes
) -> None:
    if source is None and image_size is not None:
        raise KSPDError("Another image size needs a new model. Name the backbone too, with --model.")
    model = None if source is None else best_model(source, image_size)
    with ExitStack() as stack:
        writer = _Writer(stack)
        settings = processes.from_main(lambda: writer.begin(folder))
        settings.preset = preset or settings.preset
        empty_index(settings.preset, max(1, settings.count), model.embedding_size if model else settings.dim)
        if model is not None:
            rows = processes.from_main(lambda: _files_of(writer.catalogue))
            samples, runner, problems = [Sample(path) for path in rows], Runner.of(model, processes), list[str]()
            known = fit_to_collection(runner, samples) if samples and names_backbone(source) else {}
            for chunk, vectors in embed_samples(runner, samples, problems, known):
                _require_all(problems)
                for sample, vector in zip(chunk, vectors, strict=True) if processes.is_main else []:
                    writer.catalogue.set_vector(rows[sample.path], vector)
            _require_all(problems)

        def finish() -> None:
            if model is not None:
                settings.model, settings.dim = replace_model(model, folder), model.embedding_size
            write_snapshot(writer.catalogue)
            stack.close()

        processes.from_main(finish)


def _files_of(catalogue: Catalogue) -> dict[Path, int]:
    rows = {item.file: item.row for item in catalogue.items()}
    _require_all([f"{path} has gone" for path in rows if not path.is_file()])
    return rows


def _require_all(problems: Sequence[str]) -> None:
    if problems:
        raise KSPDError(
            f"A new model must embed every image again, but: {some(problems)}. Nothing was changed. "
            "Restore these images, or drop them with `kspd index remove` or `kspd index add --prune`."
        )
