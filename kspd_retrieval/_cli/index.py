"""The commands of `kspd index`."""

from typing import Annotated

from cyclopts import App, Parameter

from .._console import say, some, warn
from .query import query
from .shared import (
    AS_USUAL,
    Device,
    Folder,
    Html,
    ImageSize,
    IndexModel,
    Json,
    Reading,
    Split,
    page_writer,
    show,
    show_json,
    size_in,
)

index = App(
    name="index",
    help="Build, change and search an index of images.\n\nExample: `kspd index build indexes/photos photos`",
)

Data = Annotated[
    str, Parameter(help="A folder of images, a CSV table, another index, or a .npz or .npy file of vectors.")
]
_PRESETS = (
    "The search method: auto, exact, half, hnsw, ivf-sq, ivf-pq, or a FAISS factory string. "
    "Milvus takes only auto, exact and hnsw."
)


@index.command
def build(
    folder: Folder,
    data: Data,
    /,
    *,
    model: str | None = None,
    preset: Annotated[str, Parameter(help=_PRESETS)] = "auto",
    split: Split = None,
    device: Device = None,
    image_size: ImageSize = None,
    reading: Reading = AS_USUAL,
) -> None:
    """Embed the images of DATA into a new index.

    Repeat the command to continue an interrupted build.

    Example: `kspd index build indexes/photos photos --model runs/photos`

    Args:
        model: A run, a saved model or a timm backbone's name. The default is a pretrained resnet18. A backbone
            gets a head that is chosen and fitted to the images and their labels.
    """
    from .._index import Index

    built = Index.build(
        folder, reading.of(data), model, preset=preset, split=split, device=device, image_size=size_in(image_size)
    )
    say(f"{folder} holds {len(built):,} images.")


@index.command
def add(
    folder: Folder,
    data: Data,
    /,
    *,
    prune: bool = False,
    label: str | None = None,
    split: Split = None,
    dry_run: bool = False,
    overwrite: bool = False,
    device: Device = None,
    model: IndexModel = None,
    reading: Reading = AS_USUAL,
) -> None:
    """Apply what has changed in DATA since it was last added. People's changes stay.

    Example: `kspd index add indexes/photos photos --prune`

    Args:
        prune: Also remove the images that were deleted from this folder, or from this table. Those that
            may only be on a disk that is not mounted stay.
        label: Give every image this label, as a person's correction.
        dry_run: List what would be done, and change nothing.
        overwrite: Let DATA win over people's changes. This undoes their labels and removals for its images.
    """
    from .._index import Index

    opened = Index(folder, device, model=model)
    done = opened.add(reading.of(data), prune=prune, label=label, split=split, dry_run=dry_run, overwrite=overwrite)
    for line in done.planned:
        show(line)
    for conflict in done.conflicts:
        say(f"Conflict: {conflict}")
    if dry_run:
        say(f"Would add {done.added:,}, update {done.updated:,}, remove {done.removed:,}. Nothing was changed.")
    else:
        say(f"Added {done.added:,}, updated {done.updated:,}, removed {done.removed:,}, skipped {len(done.skipped):,}.")
    if done.kept or done.conflicts:
        kept = f"Kept a person's label, columns or removal for {done.kept:,} of DATA's images. " if done.kept else ""
        say(f"{kept}With --overwrite, DATA wins over people's changes.")
    if label and not dry_run:
        say(f"The images of {data} that are in the index now have the label {label}.")


@index.command
def remove(folder: Folder, /, *paths: str, id: list[str] | None = None, label: list[str] | None = None) -> None:
    """Remove images from an index, and keep them out of later adds. Your own files are not deleted.

    Example: `kspd index remove indexes/photos photos/old.jpg --label discontinued`

    Args:
        paths: Image files, or folders of them.
        id: Remove the image with this id. Can be repeated.
        label: Remove every image with this label. Can be repeated.
    """
    from .._index import Index

    with Index(folder) as opened:
        say(f"Removed {opened.remove(*paths, id=id, label=label):,}.")


@index.command
def rebuild(
    folder: Folder,
    /,
    *,
    model: str | None = None,
    preset: Annotated[str | None, Parameter(help=_PRESETS)] = None,
    device: Device = None,
    image_size: ImageSize = None,
) -> None:
    """Switch an index to another search method or another model. The images keep their ids.

    Example: `kspd index rebuild indexes/photos --preset hnsw`

    Args:
        model: Embed every image again with this model. Without it, nothing is embedded.
    """
    from .._index import Index

    Index(folder, device).rebuild(model, preset=preset, image_size=size_in(image_size))
    say(f"Rebuilt {folder}.")


@index.command
def copy(
    folder: Folder,
    target: str,
    /,
    *,
    model: IndexModel = None,
    preset: Annotated[str, Parameter(help=_PRESETS)] = "auto",
) -> None:
    """Copy an index to a new folder or to Milvus. Nothing is embedded again.

    Example: `kspd index copy indexes/photos milvus://localhost:19530/photos`

    Args:
        target: A new folder, or milvus://HOST:PORT/NAME.
    """
    from .._index import Index

    copied = Index(folder, "cpu", model=model).copy(target, preset=preset)
    say(f"{target} holds {len(copied):,} images.")


index.command(query)


@index.command
def calibrate(
    folder: Folder,
    data: str | None = None,
    /,
    *,
    precision: float = 0.9,
    split: Split = None,
    device: Device = None,
    json: Json = False,
    model: IndexModel = None,
    reading: Reading = AS_USUAL,
) -> None:
    """Adjust an index's probabilities to your photographs, and set its threshold for "unknown".

    Example: `kspd index calibrate indexes/photos held-out --precision 0.95`

    Args:
        data: Labelled images that are not in the index. Include classes that the index lacks. The
            index keeps copies of them. Without DATA, it uses those that it has kept, or else its own images.
        precision: Of the queries that are not called unknown, the share that should get the right label.
    """
    from .._index import Index
    from .._workflows.index_report import expectation_of

    held_out = reading.of(data) if data else data
    found = Index(folder, device, model=model).calibrate(held_out, precision, split=split)
    if json:
        show_json(found)
        return
    show(expectation_of(found))


@index.command
def evaluate(
    folder: Folder,
    data: Data,
    /,
    *,
    split: Split = None,
    device: Device = None,
    json: Json = False,
    html: Html = None,
    model: IndexModel = None,
    reading: Reading = AS_USUAL,
) -> None:
    """Query an index with labelled images, and measure how often it names them correctly.

    A label that the index lacks counts as an unknown class.

    Example: `kspd index evaluate indexes/photos held-out --html evaluation.html`
    """
    from .._files import absolute
    from .._index import BrowsableIndex
    from .._workflows.index_report import as_page, figures_of

    write_page = page_writer(html)
    opened = BrowsableIndex(folder, device, model=model)
    assessment = opened.assess(reading.of(data), split)
    settings = {"index": absolute(folder).name, "queries": absolute(data).name, "split": split}
    write_page(lambda: as_page(assessment, settings | opened.facts(), opened.some_views()))
    if json:
        show_json(assessment.metrics())
    else:
        show(figures_of(assessment).as_text())


@index.command
def info(folder: Folder, /, *, json: Json = False) -> None:
    """Check an index, and show its size, its search method and its calibration.

    Example: `kspd index info indexes/photos`
    """
    from .._index import Index
    from .._workflows.index_report import expectation_of

    facts = Index.open(folder, device="cpu").info()
    if facts["missing"]:
        warn(
            f"The files of {facts['missing']:,} of the {facts['count']:,} images are missing: "
            f"{some(facts['missing_files'])}. Searching works, but they cannot be shown, or embedded by another model. "
            "Put them back, or `kspd index add` them from where they are."
        )
    if json:
        show_json(facts)
        return
    for name, value in facts.items():
        if name == "recall" and value is not None:
            show(f"{name:16}{value:.1%} of the true neighbours are found")
        elif name == "keypoints":
            show(f"{name:16}{'verify every answer' if value else 'are not used'}")
        elif name not in ("missing_files", "recall", "precision", "threshold", "expected"):
            show(f"{name:16}{value}")
    if "expected" in facts:
        show(f"\n{expectation_of(facts)}")
