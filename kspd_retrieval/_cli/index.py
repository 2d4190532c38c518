"""The commands of `kspd index`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter

from .._console import say
from .._errors import KSPDError
from .shared import Device, Html, Json, Rerank, Split, page_writer, show, show_json

if TYPE_CHECKING:
    from .._index import Box, Result

index = App(
    name="index",
    help="Build, change and search an index of images.\n\nExample: `kspd index build indexes/photos photos`",
)

Folder = Annotated[str, Parameter(name="INDEX", help="The index's folder.")]
Data = Annotated[str, Parameter(help="A folder of images, a CSV table, or the .npz that `kspd embed` wrote.")]
ImageSize = Annotated[int | None, Parameter(help="The side in pixels at which a backbone sees the images.")]
_PRESETS = "auto, exact, half, hnsw, ivf-sq, ivf-pq, or a FAISS factory string."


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
) -> None:
    """Embed DATA into a new index. The same command goes on with a build that was interrupted.

    Example: `kspd index build indexes/photos photos --model runs/photos`

    Args:
        model: A run, a saved model or a timm backbone's name. The default is resnet18, with no training.
    """
    from .._index import Index

    built = Index.build(folder, data, model, preset=preset, split=split, device=device, image_size=image_size)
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
) -> None:
    """Embed what is new or changed in DATA, and update the labels of the rest.

    Example: `kspd index add indexes/photos photos --prune`

    Args:
        prune: Also drop what DATA once held and now lacks.
        label: Give every image this label.
    """
    from .._index import Index

    done = Index(folder, device).add(data, prune=prune, label=label, split=split)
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


def _box(text: str) -> "Box":
    try:
        left, top, right, bottom = map(float, text.split(","))
    except ValueError:
        raise KSPDError(f"--box takes LEFT,TOP,RIGHT,BOTTOM in pixels, such as 10,20,300,400, not {text!r}.") from None
    return left, top, right, bottom


def _as_json(image: Path, result: "Result") -> dict[str, Any]:
    matches = [{k: v for k, v in asdict(m).items() if k != "rerank_score" or v is not None} for m in result.matches]
    return {"query": str(image), "label": result.label, "confidence": result.confidence, "matches": matches}


def _as_text(image: Path, result: "Result") -> str:
    from .._reports import aligned

    vote = "" if result.label is None else f": {result.label}, with {result.confidence:.0%} of the vote"
    table = [[f"  {match.score:6.3f}", match.id, match.label or "", match.path] for match in result.matches]
    return f"{image}{vote}\n{aligned(table) or '  No match.'}"


@index.command
def query(
    folder: Folder,
    /,
    *images: str,
    k: Annotated[int, Parameter(name="-k")] = 10,
    box: str | None = None,
    label: list[str] | None = None,
    one_per_label: bool = False,
    rerank: Rerank = None,
    device: Device = None,
    json: Json = False,
    html: Html = None,
) -> None:
    """Find each image's nearest matches, and the label that they vote for.

    Example: `kspd index query indexes/photos query.jpg -k 5 --html results.html`

    Args:
        images: Images, or folders of them.
        k: How many matches.
        box: Search for this part alone: LEFT,TOP,RIGHT,BOTTOM in pixels.
        label: Search only among this label. It may be repeated.
        one_per_label: Keep only each label's best match.
    """
    from .._data import read_data
    from .._index import Index, cropped

    write_page = page_writer(html)
    if not images:
        raise KSPDError(f"Name an image to search for, as in: kspd index query {folder} query.jpg")
    files = [
        file
        for image in map(Path, images)
        for file in ([sample.path for sample in read_data(image).samples] if image.is_dir() else [image])
    ]
    pictures = [file if box is None else cropped(file, _box(box)) for file in files]
    with Index.open(folder, device=device) as opened:
        results = opened.query_many(pictures, k, label=label, one_per_label=one_per_label, rerank=rerank)

    def page() -> str:
        from .._workflows.results import results_page

        return results_page(folder, list(zip(files, pictures, strict=True)), results, rerank, device)

    write_page(page)
    if json:
        show_json(list(map(_as_json, files, results)))
    else:
        show("\n".join(map(_as_text, files, results)))


@index.command
def info(folder: Folder, /, *, json: Json = False) -> None:
    """Check an index, and show its size, its preset and that preset's measured recall.

    Example: `kspd index info indexes/photos`
    """
    from .._index import Index

    facts = Index.open(folder, device="cpu").info()
    if json:
        show_json(facts)
    else:
        show("\n".join(f"{name:16}{round(v, 3) if isinstance(v, float) else v}" for name, v in facts.items()))
