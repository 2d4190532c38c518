"""The commands of `kspd index`."""

from typing import Annotated

from cyclopts import App, Parameter

from .._console import say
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
    show_metrics,
)

index = App(
    name="index",
    help="Build, change and search an index of images.\n\nExample: `kspd index build indexes/photos photos`",
)

Data = Annotated[str, Parameter(help="A folder of images, a CSV table, or the .npz that `kspd embed` wrote.")]
_PRESETS = "auto, exact, half, hnsw, ivf-sq, ivf-pq, or a FAISS factory string. Milvus: auto, exact or hnsw."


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
    """Embed DATA into a new index. The same command goes on with a build that was interrupted.

    Example: `kspd index build indexes/photos photos --model runs/photos`

    Args:
        model: A run, a saved model or a timm backbone's name. The default is resnet18, with no training.
    """
    from .._index import Index

    built = Index.build(
        folder, reading.of(data), model, preset=preset, split=split, device=device, image_size=image_size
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
    device: Device = None,
    model: IndexModel = None,
    reading: Reading = AS_USUAL,
) -> None:
    """Embed what is new or changed in DATA, and update the labels of the rest.

    Example: `kspd index add indexes/photos photos --prune`

    Args:
        prune: Also drop what DATA once held and now lacks.
        label: Give every image this label.
    """
    from .._index import Index

    done = Index(folder, device, model=model).add(reading.of(data), prune=prune, label=label, split=split)
    say(f"Added {done.added:,}, updated {done.updated:,}, removed {done.removed:,}, skipped {len(done.skipped):,}.")


@index.command
def remove(folder: Folder, /, *paths: str, id: list[str] | None = None, label: list[str] | None = None) -> None:
    """Drop images from the index. Their files stay.

    Example: `kspd index remove indexes/photos photos/old.jpg --label discontinued`

    Args:
        paths: Images, or folders of them.
        id: An image's id. It may be repeated.
        label: Every image with this label. It may be repeated.
    """
    from .._index import Index

    say(f"Removed {Index(folder).remove(*paths, id=id, label=label):,}.")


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
    """Move to another preset or model, all at once and keeping the ids.

    Example: `kspd index rebuild indexes/photos --preset hnsw`

    Args:
        model: Embed every image again with this model. Without it nothing is embedded.
    """
    from .._index import Index

    Index(folder, device).rebuild(model, preset=preset, image_size=image_size)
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
    """Copy an index to a new folder or Milvus collection, with no embedding.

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
    """Fit the probabilities that queries get, and set how sure the index must be to answer.

    Example: `kspd index calibrate indexes/photos held-out --precision 0.95`

    Args:
        data: Labelled images that are not in the index, unknown classes included. The default is the index's own.
        precision: The share of the answers that should be right. The other queries are called unknown.
    """
    from .._index import Index

    found = Index(folder, device, model=model).calibrate(data and reading.of(data), precision, split=split)
    if json:
        show_json(found)
    else:
        done = "Not calibrated" if found["calibrated_on"] == "too few images" else "Calibrated"
        say(f"{done}, on {found['calibrated_on']}. The index answers from a probability of {found['threshold']:.0%}.")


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
    """Name labelled queries, and measure the answers. A label that the index lacks counts as unknown.

    Example: `kspd index evaluate indexes/photos held-out --html evaluation.html`
    """
    from .._files import absolute
    from .._index import Listing, assess, open_store
    from .._workflows.index_report import as_page, figures_of

    write_page = page_writer(html)
    assessment = assess(open_store(folder, device, model), Listing.of_queries(reading.of(data), split))
    write_page(lambda: as_page(absolute(folder).name, assessment))
    if json:
        show_json(assessment.metrics())
    else:
        show_metrics(figures_of(assessment))


@index.command
def info(folder: Folder, /, *, json: Json = False) -> None:
    """Check an index, and show its size, its preset with the measured recall, and its calibration.

    Example: `kspd index info indexes/photos`
    """
    from .._index import Index

    facts = Index.open(folder, device="cpu").info()
    if json:
        show_json(facts)
    else:
        show("\n".join(f"{name:16}{round(v, 3) if isinstance(v, float) else v}" for name, v in facts.items()))
