"""The command `kspd index query`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from .._errors import KSPDError
from .shared import Device, Folder, Html, IndexModel, Json, Rerank, page_writer, show, show_json

if TYPE_CHECKING:
    from .._index import Box, Result


_IF_ANY = ("rerank_score", "box")


def _as_json(image: Path, box: "Box | None", result: "Result") -> dict[str, Any]:
    fields = asdict(result)
    matches = [{k: v for k, v in m.items() if k not in _IF_ANY or v is not None} for m in fields.pop("matches")]
    return {"query": str(image), **({"box": box} if box else {}), **fields, "matches": matches}


def _at(image: Path | str, box: "Box | None") -> str:
    return f"{image} at {','.join(f'{side:g}' for side in box)}" if box else str(image)


def _as_text(image: Path, box: "Box | None", result: "Result") -> str:
    from .._reports import aligned, also_possible, verdict

    name = _at(image, box)
    table = [
        [f"  {match.score:6.3f}", match.id, match.label or "", _at(match.path, match.box)] for match in result.matches
    ]
    lines = [": ".join(filter(None, [name, verdict(result)])), also_possible(result), aligned(table) or "  No match."]
    return "\n".join(filter(None, lines))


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
    """Name each image's class, or call it unknown, and list its nearest matches.

    Example: `kspd index query indexes/photos query.jpg -k 5 --html results.html`

    Args:
        images: Images, or folders of them.
        k: How many matches.
        box: Search for this part alone: LEFT,TOP,RIGHT,BOTTOM in pixels. Repeat it for several answers.
        label: Search only among this label. It may be repeated.
        one_per_label: Keep only each label's best match.
        where: COLUMN=VALUE: search only the images that have it. Repeat it for more values, or more columns.
        exclude_self: If an image is in the index, answer as if it were not.
    """
    from .._data import read_data
    from .._index import Index, crops, open_store, parse_box, parse_where

    write_page = page_writer(html)
    if not images:
        raise KSPDError(f"Name an image to search for, as in: kspd index query {folder} query.jpg")
    files = [
        file
        for image in map(Path, images)
        for file in ([sample.path for sample in read_data(image).samples] if image.is_dir() else [image])
    ]
    boxes = [parse_box(text, "--box") for text in box or []]
    options: dict[str, Any] = {"label": label, "where": parse_where(where or [], "--where")}
    options |= {"one_per_label": one_per_label, "k": k, "rerank": rerank, "exclude_self": exclude_self}
    with Index.open(folder, device=device, model=model) as index:
        if boxes:
            results = [result for file in files for result in index.query_boxes(file, boxes, **options)]
        else:
            results = index.query_many(files, **options)
    parts: Sequence[Box | None] = boxes if boxes else (None,)
    asked = [(file, part) for file in files for part in parts]

    def page() -> str:
        from .._workflows.results import results_page

        pictures = [(file, crops(file, [part])[0] if part else file) for file, part in asked]
        return results_page(open_store(folder, device, model), pictures, results, rerank)

    write_page(page)
    answers = [(*question, result) for question, result in zip(asked, results, strict=True)]
    if json:
        show_json([_as_json(*answer) for answer in answers])
    else:
        show("\n".join(_as_text(*answer) for answer in answers))
