"""The command `kspd index query`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from cyclopts import Parameter

from .._errors import KSPDError
from .shared import Device, Folder, Html, IndexModel, Json, Rerank, page_writer, show, show_json

if TYPE_CHECKING:
    from .._index import Box, BrowsableIndex, Result


class _Answer(NamedTuple):
    image: Path
    box: "Box | None"
    result: "Result"


def _as_json(image: Path, box: "Box | None", result: "Result") -> dict[str, Any]:
    document: dict[str, Any] = {"query": str(image)}
    if box:
        document["box"] = box
    fields = asdict(result)
    matches = fields.pop("matches")
    found_at, sighting = fields.pop("box"), fields.pop("sighting")
    if sighting:
        fields |= {"box": box or found_at, "sighting": sighting}
    for match in matches:
        for optional in ("rerank_score", "box"):
            if match[optional] is None:
                del match[optional]
    return document | fields | {"matches": matches}


def _at(image: Path | str, box: "Box | None") -> str:
    """Name an image, or a box in it."""
    if not box:
        return str(image)
    return f"{image} at {','.join(f'{side:g}' for side in box)}"


def _as_text(image: Path, box: "Box | None", result: "Result") -> str:
    from .._reports import aligned, also_possible, verdict, where_found

    heading = ": ".join(filter(None, [_at(image, box), verdict(result)]))
    table = [
        [f"  {match.score:6.3f}", match.id, match.label or "", _at(match.path, match.box)] for match in result.matches
    ]
    lines = [heading, where_found(result), also_possible(result), aligned(table) or "  No match."]
    return "\n".join(filter(None, lines))


def _as_page(index: "BrowsableIndex", answers: Sequence[_Answer], rerank: str | None) -> str:
    from .._index import regions
    from .._workflows.results import results_page

    queries = []
    for image, box, _ in answers:
        searched_for = regions(image, [box])[0] if box else image
        queries.append((image, searched_for))
    return results_page(index, queries, [answer.result for answer in answers], rerank)


def _files_in(images: Sequence[str]) -> list[Path]:
    """Replace each folder by the images in it."""
    from .._data import read_data

    files = []
    for image in map(Path, images):
        if image.is_dir():
            files += [sample.path for sample in read_data(image).samples]
        else:
            files.append(image)
    return files


def query(
    folder: Folder,
    /,
    *images: str,
    k: Annotated[int, Parameter(name="-k")] = 10,
    box: list[str] | None = None,
    label: list[str] | None = None,
    one_per_label: bool = False,
    rerank: Rerank = None,
    device: Device = None,
    json: Json = False,
    html: Html = None,
    where: list[str] | None = None,
    exclude_self: bool = False,
    model: IndexModel = None,
) -> None:
    """Find each image's nearest matches, and name its class or call it unknown.

    Example: `kspd index query indexes/photos query.jpg -k 5 --html results.html`

    Args:
        images: Image files, or folders of them.
        k: How many matches to list.
        box: Search for this part of the image alone: LEFT,TOP,RIGHT,BOTTOM in pixels. Repeat it to get
            an answer for each box.
        label: Search only the images with this label. Can be repeated.
        one_per_label: Keep only the best match of each label.
        where: Search only the images with this value in a column, as in store=north. Can be repeated.
        exclude_self: If an image is in the index, answer as if it were not.
    """
    from .._index import BrowsableIndex, parse_box, parse_where

    write_page = page_writer(html)
    if not images:
        raise KSPDError(f"Name an image to search for, as in: kspd index query {folder} query.jpg")
    files = _files_in(images)
    boxes = [parse_box(text, "--box") for text in box or []]
    options: dict[str, Any] = {
        "k": k,
        "label": label,
        "where": parse_where(where or [], "--where"),
        "one_per_label": one_per_label,
        "rerank": rerank,
        "exclude_self": exclude_self,
    }
    with BrowsableIndex.open(folder, device=device, model=model) as index:
        if boxes:
            answers = [
                _Answer(file, part, result)
                for file in files
                for part, result in zip(boxes, index.query_boxes(file, boxes, **options), strict=True)
            ]
        else:
            results = index.query_many(files, **options)
            answers = [_Answer(file, None, result) for file, result in zip(files, results, strict=True)]
        write_page(lambda: _as_page(index, answers, rerank))
    if json:
        show_json([_as_json(*answer) for answer in answers])
    else:
        show("\n".join(_as_text(*answer) for answer in answers))
