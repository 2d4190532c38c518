"""Builds and rebuilds an index in a folder. Every process embeds, and only the main one writes.

A new index is built in a hidden staging folder beside its final place, and is renamed when it is
complete. The build commits as it goes, so that the same command can continue it after a failure.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from ..._console import say, some
from ..._data import Sample
from ..._distributed import Processes
from ..._embedding import Chunk, Runner, embed_samples, fit_to_collection
from ..._errors import KSPDError
from ..._files import delete, file_of, require_unused, write_text
from ..._models import CATALOGUE, ModelSource, PooledNet, fingerprint, load_model, names_backbone
from ..adding import Writer, model_to_build_with
from ..calibrating import calibrate_if_due
from ..catalogue import Settings
from ..listing import Listing
from .catalogue import FolderCatalogue
from .gallery import whole_gallery
from .own_model import store_model, store_or_repair_model, stored_model
from .presets import empty_index
from .schema import FolderSettings
from .snapshot import write_snapshot
from .transactions import create_catalogue, transaction
from .writing import LOCK, locked, sweep, writing

_REQUEST = "request.json"  # In a staging folder, it records the DATA and the model of the build.
_IMAGES_IN_A_COMMIT = 256


def _staging_for(folder: Path) -> Path:
    place = folder.resolve()
    if place.is_mount():
        raise KSPDError(f"{folder} is a mount point, which a finished index cannot replace. Name a folder inside it.")
    return place.with_name(f".{place.name}.building")


def _require_usable_preset(preset: str, count: int, dim: int) -> None:
    """Raise now, before any image is embedded, if the snapshot could not be created at the end."""
    empty_index(preset, count, dim)


def _claim(staging: Path, request: dict[str, str], stack: ExitStack) -> str | None:
    """Lock the staging folder until `stack` is closed, and empty it unless it has the same build.

    Returns:
        The name of the model in it, if it has an interrupted build of the same `request`.
    """
    staging.mkdir(parents=True, exist_ok=True)
    stack.enter_context(locked(staging, patience=0))
    request_file = staging / _REQUEST
    if request_file.is_file() and json.loads(request_file.read_bytes()) == request:
        with transaction(staging) as catalogue:
            count = catalogue.settings.count
            say(f"Continuing an interrupted build, which already has {count:,} images.")
            return catalogue.settings.model
    # The request is deleted first, so that a kill cannot leave it beside half of an old build.
    delete(request_file)
    for path in list(staging.iterdir()):
        if path.name != LOCK:
            delete(path)
    return None


def _create_empty(staging: Path, folder: Path, model: PooledNet, preset: str) -> None:
    """Save the model and an empty catalogue in `staging`, for an index that will be at `folder`."""
    name = store_model(model, staging)
    settings = FolderSettings(model=name, dim=model.embedding_size, preset=preset, home=str(folder))
    create_catalogue(staging, settings)


def _finish(catalogue: FolderCatalogue, folder: Path, stack: ExitStack) -> None:
    """Complete the staged index, close `stack` to release it, and rename it to `folder`."""
    staging = catalogue.folder
    write_snapshot(catalogue)
    calibrate_if_due(catalogue, whole_gallery)
    catalogue.commit()
    sweep(staging)
    stack.close()

    require_unused(folder)
    place = folder.resolve()
    if place.is_dir():
        place.rmdir()
    staging.rename(place)
    delete(folder / _REQUEST)


def _with_commits(chunks: Iterable[Chunk], catalogue: FolderCatalogue) -> Iterator[Chunk]:
    """Yield the chunks, and commit whenever the caller has added enough images."""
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
    """Build an index with the model `source`, or continue a build of the same DATA and model."""
    remedy = ", or delete it. To add images to it, use `kspd index add`" if (folder / CATALOGUE).exists() else ""
    processes.from_main(lambda: require_unused(folder, remedy))
    staging = _staging_for(folder)
    model = model_to_build_with(listing, source, image_size)
    _require_usable_preset(preset, len(listing.samples), model.embedding_size)
    request = {"data": repr(listing.source), "model": fingerprint(model)}

    with ExitStack() as stack:
        writer = Writer[FolderCatalogue](stack)
        staged_model_name = processes.from_main(lambda: _claim(staging, request, stack))
        is_resumed = staged_model_name is not None
        if staged_model_name is not None:
            # The staged model may have been fitted to the images, so it can differ from `model`.
            model = stored_model(staging, staged_model_name)
        runner = Runner.of(model, processes)

        def begin() -> list[Sample]:
            if not is_resumed:
                _create_empty(staging, folder, model, preset)
                write_text(staging / _REQUEST, json.dumps(request))
            writer.catalogue = stack.enter_context(transaction(staging))
            writer.catalogue.upgrade()
            writer.catalogue.settings.preset = preset
            return writer.plan(listing)

        def finish() -> None:
            if is_resumed:  # Images may have left DATA since the first attempt.
                writer.update.prune(everything=True)
            if not writer.catalogue.settings.count:
                raise KSPDError(f"None of the images in {listing.root} could be read, so no index was built.")
            _finish(writer.catalogue, folder, stack)

        say(f"Indexing {len(listing.samples):,} images.")
        try:
            known: dict[Path, np.ndarray] = {}
            if not is_resumed and listing.vectors is None and names_backbone(source):
                known = fit_to_collection(runner, listing.samples)
            pending = processes.from_main(begin)
            chunks = embed_samples(runner, pending, [], known)
            if processes.is_main:
                chunks = _with_commits(chunks, writer.catalogue)
            for samples, vectors in chunks:
                if processes.is_main:
                    writer.update.put(samples, vectors)
            processes.from_main(finish)
        except KSPDError:
            # The staging folder is kept only if its embeddings may have taken long to compute.
            is_quick = listing.vectors is not None or len(listing.samples) < _IMAGES_IN_A_COMMIT
            if processes.is_main and is_quick:
                stack.close()
                delete(staging)
            raise


@contextmanager
def creating(folder: Path, like: Settings, model_of: Callable[[], PooledNet]) -> Iterator[FolderCatalogue]:
    """Create an index to copy into. See `Store.creating`. A failure leaves nothing behind."""
    require_unused(folder)
    staging = _staging_for(folder)
    model = model_of()
    _require_usable_preset(like.preset, max(1, like.count), like.dim)
    with ExitStack() as stack:
        _claim(staging, {}, stack)  # No build has the empty request, so a copy always starts anew.
        try:
            _create_empty(staging, folder, model, like.preset)
            catalogue = stack.enter_context(transaction(staging))
            yield catalogue
            _finish(catalogue, folder, stack)
        except BaseException:
            stack.close()
            delete(staging)
            raise


def rebuild(
    folder: Path, source: ModelSource | None, preset: str | None, image_size: int | None, processes: Processes
) -> None:
    """Write a new snapshot, in one transaction. With a model `source`, embed all images first."""
    model = None
    if source is not None:
        model = load_model(source, image_size=image_size, copy=True)
    elif image_size is not None:
        raise KSPDError("Another image size needs a new model. Name the backbone too, with --model.")

    with ExitStack() as stack:
        writer = Writer[FolderCatalogue](stack)
        processes.from_main(lambda: writer.begin(writing(folder)))
        # The main process gets the catalogue's own object here, so its changes to it are stored.
        settings = processes.from_main(lambda: writer.catalogue.settings)
        if preset:
            settings.preset = preset
        dim = settings.dim if model is None else model.embedding_size
        _require_usable_preset(settings.preset, max(1, settings.count), dim)
        if model is not None:
            _embed_again(writer, model, names_backbone(source), processes)

        def finish() -> None:
            if model is not None:
                settings.model = store_or_repair_model(model, folder)
                settings.dim = model.embedding_size
            write_snapshot(writer.catalogue)
            stack.close()

        processes.from_main(finish)


def _embed_again(writer: Writer[FolderCatalogue], model: PooledNet, needs_fit: bool, processes: Processes) -> None:
    """Replace every vector. With `needs_fit`, the model's head is first fitted to the images."""
    row_of = processes.from_main(lambda: _rows_by_file(writer.catalogue))
    samples = [Sample(path) for path in row_of]
    runner = Runner.of(model, processes)
    known: dict[Path, np.ndarray] = {}
    if samples and needs_fit:
        known = fit_to_collection(runner, samples)
    problems: list[str] = []
    for chunk, vectors in embed_samples(runner, samples, problems, known):
        _require_no_problems(problems)
        if processes.is_main:
            for sample, vector in zip(chunk, vectors, strict=True):
                writer.catalogue.set_vector(row_of[sample.path], vector)
    _require_no_problems(problems)


def _rows_by_file(catalogue: FolderCatalogue) -> dict[Path, int]:
    """Return the row of each image. Raises if any image's file has gone."""
    row_of = {item.file: item.row for item in catalogue.items()}
    _require_no_problems([f"{path} has gone" for path in row_of if not file_of(path).is_file()])
    return row_of


def _require_no_problems(problems: Sequence[str]) -> None:
    if problems:
        raise KSPDError(
            f"A new model must embed every image again, but: {some(problems)}. "
            "Nothing was changed. Restore these images, or remove them from the index with "
            "`kspd index remove` or `kspd index add --prune`."
        )
