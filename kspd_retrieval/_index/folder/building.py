"""Building a folder's index, and rebuilding it. Every process embeds, and the main one writes."""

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
from ..._models import CATALOGUE, ModelSource, PooledNet, best_model, fingerprint, names_backbone
from ..adding import Writer, model_to_build_with
from ..calibrating import calibrate_if_due
from ..catalogue import Settings
from ..items import Listing
from .catalogue import FolderCatalogue
from .gallery import whole_gallery
from .own_model import replace_model, store_model, stored_model
from .presets import empty_index
from .schema import FolderSettings
from .snapshot import write_snapshot
from .transactions import create_catalogue, transaction
from .writing import LOCK, locked, sweep, writing

_REQUEST = "request.json"
_IMAGES_IN_A_COMMIT = 256


def _staging_for(folder: Path) -> Path:
    """The hidden folder in which an index is built, and which becomes `folder` when it is whole."""
    if (place := folder.resolve()).is_mount():
        raise KSPDError(f"{folder} is a mount point, which a finished index cannot replace. Name a folder inside it.")
    return place.with_name(f".{place.name}.building")


def _begin(staging: Path, folder: Path, model: PooledNet, preset: str) -> None:
    name = store_model(model, staging)
    create_catalogue(staging, FolderSettings(model=name, dim=model.embedding_size, preset=preset, home=str(folder)))


def _finish(catalogue: FolderCatalogue, folder: Path, stack: ExitStack) -> None:
    """`stack` holds the transaction and the lock."""
    write_snapshot(catalogue)
    calibrate_if_due(catalogue, whole_gallery)
    catalogue.commit()
    sweep(catalogue.folder)
    stack.close()
    require_unused(folder)
    if (place := folder.resolve()).is_dir():
        place.rmdir()
    catalogue.folder.rename(place)
    delete(folder / _REQUEST)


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


def _in_commits(chunks: Iterable[Chunk], catalogue: FolderCatalogue) -> Iterator[Chunk]:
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
    staging, model = _staging_for(folder), model_to_build_with(listing, source, image_size)
    empty_index(preset, len(listing.samples), model.embedding_size)
    request = {"data": repr(listing.source), "model": fingerprint(model)}

    with ExitStack() as stack:
        writer, known = Writer[FolderCatalogue](stack), dict[Path, np.ndarray]()
        begun = processes.from_main(lambda: _claim(staging, request, stack))
        runner = Runner.of(stored_model(staging, begun) if begun else model, processes)

        def begin() -> list[Sample]:
            if not begun:
                _begin(staging, folder, model, preset)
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
            _finish(writer.catalogue, folder, stack)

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


@contextmanager
def creating(folder: Path, like: Settings, model_of: Callable[[], PooledNet]) -> Iterator[FolderCatalogue]:
    """See `Store.creating`."""
    require_unused(folder)
    staging, model = _staging_for(folder), model_of()
    empty_index(like.preset, max(1, like.count), like.dim)
    with ExitStack() as stack:
        _claim(staging, {}, stack)
        try:
            _begin(staging, folder, model, like.preset)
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
    if source is None and image_size is not None:
        raise KSPDError("Another image size needs a new model. Name the backbone too, with --model.")
    model = None if source is None else best_model(source, image_size)
    with ExitStack() as stack:
        writer = Writer[FolderCatalogue](stack)
        processes.from_main(lambda: writer.begin(writing(folder)))
        settings = processes.from_main(lambda: writer.catalogue.settings)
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


def _files_of(catalogue: FolderCatalogue) -> dict[Path, int]:
    rows = {item.file: item.row for item in catalogue.items()}
    _require_all([f"{path} has gone" for path in rows if not file_of(path).is_file()])
    return rows


def _require_all(problems: Sequence[str]) -> None:
    if problems:
        raise KSPDError(
            f"A new model must embed every image again, but: {some(problems)}. Nothing was changed. "
            "Restore these images, or drop them with `kspd index remove` or `kspd index add --prune`."
        )
