"""Gives an index's contents back as ordinary DATA: in a folder of their own, or where they are."""

import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from .._console import progress, some, warn
from .._data import (
    EMBEDDINGS,
    Dataset,
    Sample,
    cached_file,
    classes_of,
    scene_in,
    suffix_of,
    vouched_for,
    write_export,
    write_table,
)
from .._embedding import Chunk, write_vectors
from .._errors import KSPDError
from .._files import atomically, box_of, file_of, with_box
from .._models import save_model
from .._search.faiss_library import faiss
from .classes import class_table, with_every_class
from .given_queries import GivenQueries
from .head import with_splits
from .model import IndexModel, fingerprint_in, has_no_model, is_own
from .records import Record
from .store import Store, batches


def _samples(store: Store, records: Sequence[Record], paths: Sequence[Path]) -> list[Sample]:
    """Return the records as samples that have these paths."""
    samples = [
        Sample(Path(each.path or each.id), each.label, None, each.id, each.meta, scene=scene_in(each.meta))
        for each in records
    ]
    return [replace(sample, path=path) for sample, path in zip(with_splits(store, samples), paths, strict=True)]


def as_dataset(store: Store, root: Path) -> Dataset:
    """Pictures that are not files are written to the cache."""
    if has_no_model(store):
        raise KSPDError(f"{store.name} has only vectors, so it is not DATA. `kspd index export` writes them out.")
    records, paths, owned = [record for page in store.pages() for record in page], [], set()
    for record in records:
        image = store.image_of(record)
        paths.append(image if isinstance(image, Path) else cached_file(Path("images", str(record.picture)), image))
        if record.picture:
            owned.add(paths[-1])
    samples, columns = _samples(store, records, paths), ["label", "id", *store.columns()]
    return Dataset(root, samples, classes_of(samples), columns, "an index", class_table=class_table(store), owned=owned)


def _copy_images(store: Store, records: Sequence[Record], folder: Path) -> list[Path]:
    """Return each image's path in the export. The boxes of one photograph share its copy."""
    (folder / "images").mkdir()
    names: dict[object, Path] = {}
    missing = []
    for record in progress(records, "Exporting"):
        original = Path(record.picture) if record.picture else file_of(str(record.path))
        if original in names:
            continue
        stem = re.sub(r"[^\w-]+", "_", (record.label or "") if record.picture else original.stem, flags=re.ASCII)
        suffix = original.suffix if re.fullmatch(r"\.\w{1,8}", original.suffix, re.ASCII) else ".jpg"
        name = names[original] = Path("images", f"{len(names):06}-{stem[:60]}{suffix}")
        if not store.has_image(record):
            missing.append(original)
        elif isinstance(image := store.image_of(record), Path):
            shutil.copyfile(file_of(image), folder / name)
        else:
            (folder / name).write_bytes(image)
    if missing and not has_no_model(store):
        warn(
            f"The export has only the rows and the vectors of {len(missing):,} images: {some(missing, 3)}. "
            f"An index that is built from its {EMBEDDINGS} has them too."
        )
    return [
        names[Path(each.picture)] if each.picture else with_box(names[file_of(str(each.path))], box_of(str(each.path)))
        for each in records
    ]


def calibration_images(store: Store, folder: Path) -> list[Sample]:
    """Write the calibration photographs into `folder`, and list them. A scene that has joined the index is left out."""
    given, present, samples = GivenQueries.read(store), store.renames(), []
    if not given or given.is_synthetic:
        return []
    taught = [str(record.digest) for record in store.find("digest", given.pictures)]
    given = given.at(np.flatnonzero(~np.isin(given.scenes, given.scenes[np.isin(given.digests, taught)])))
    folder.mkdir()
    for rows in batches(range(len(given.labels)), 64):
        copies = store.documents("calibration", set(given.digests[rows].tolist()))
        for row in rows:
            if copy := copies.get(given.digests[row]):
                (file := folder / f"{row:04}{suffix_of(copy)}").write_bytes(copy)
                label = str(given.labels[row])
                samples.append(Sample(file, present.get(label, label), scene=f"calibration {given.scenes[row]}"))
    return samples


def export(store: Store, model: IndexModel, target: Path) -> int:
    """Do what `Index.export` describes, inside a `reading` block."""
    settings, records = store.state.settings, [record for page in store.pages() for record in page]
    if not records:
        raise KSPDError(f"{store.name} has no images, so nothing was exported.")
    with atomically(target) as folder:
        folder.mkdir()
        samples, flat = _samples(store, records, _copy_images(store, records, folder)), faiss.IndexFlatIP(settings.dim)

        def chunks() -> Iterator[Chunk]:
            for batch in batches(samples):
                flat.add(vectors := store.vectors([str(sample.id) for sample in batch]))
                yield batch, vectors

        stamps = dict.fromkeys(sample.path for sample in samples)
        write_vectors(folder / EMBEDDINGS, chunks(), settings.dim, fingerprint_in(settings.model), stamps)
        with (folder / "index.faiss").open("wb") as stream:
            faiss.write_index(flat, faiss.PyCallbackIOWriter(stream.write))
        write_export(folder, samples, with_every_class(class_table(store), store.class_sizes()))
        if held_out := calibration_images(store, folder / "calibration"):
            rows = [
                [each.path.relative_to(folder).as_posix(), vouched_for(each.label or ""), each.scene]
                for each in held_out
            ]
            write_table(folder / "calibration.csv", ["path", "label", "scene"], rows)
        if model.is_available and not is_own(settings.model):
            save_model(model.load(settings.model), folder / "model")
    return len(samples)
