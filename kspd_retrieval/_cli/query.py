"""The command `kspd index query`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from cyclopts import Parameter

from .._console import is_main, say
from .._errors import KSPDError
from .._files import absolute, require_writable
from .shared import Device, Folder, Html, IndexModel, Json, Rerank, page_writer, show, show_json

if TYPE_CHECKING:
    from .._index import Box, BrowsableIndex, Result


_ARRAYS = (".npy", ".npz")
_CSV_COLUMNS = ["query", "box", "label", "probability", "known", "match", "score", "problem"]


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

    columns = ", ".join(f"{name}: {value}" for name, value in result.meta.items())
    heading = ": ".join(filter(None, [_at(image, box), verdict(result)]))
    table = [
        [f"  {match.score:6.3f}", match.id, match.label or "", _at(match.path, match.box)] for match in result.matches
    ]
    lines = [heading, columns, where_found(result), also_possible(result), aligned(table) or "  No match."]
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


def _vectors_in(files: Sequence[str]) -> dict[Path, Any]:
    """Return each row of the arrays among the files, under a name such as `queries.npy#0`."""
    from .._index import vectors_in

    arrays = [file for file in files if Path(file).suffix.lower() in _ARRAYS and not Path(file).is_dir()]
    return {Path(f"{file}#{row}"): vector for file in arrays for row, vector in enumerate(vectors_in(file))}


def _require_replaceable(file: Path) -> None:
    """Earlier answers may be overwritten, but no table of the user's."""
    require_writable(file)
    if file.exists():
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            if not stream.read(200).replace('"', "").startswith(",".join(_CSV_COLUMNS)):
                raise KSPDError(f"{file} already exists, and holds no earlier answers. Choose another name.")


def _write_csv(file: Path, answers: Sequence[_Answer], problems: Mapping[Path, str]) -> None:
    from .._data import write_table

    columns, rows = list({name: None for answer in answers for name in answer.result.meta}), []
    for image, box, result in answers:
        best = (result.matches[0].id, f"{result.matches[0].score:.4f}") if result.matches else (None, None)
        sides = box and " ".join(f"{side:g}" for side in box)
        named = result.label, f"{result.probability:.4f}", str(result.known).lower()
        rows.append([image, sides, *named, *best, None, *map(result.meta.get, columns)])
    rows += [[image, *[None] * (len(_CSV_COLUMNS) - 2), problem] for image, problem in problems.items()]
    write_table(file, [*_CSV_COLUMNS, *(f"meta.{name}" if name in _CSV_COLUMNS else name for name in columns)], rows)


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
    csv: str | None = None,
    where: list[str] | None = None,
    exclude_self: bool = False,
    model: IndexModel = None,
) -> None:
    """Find each image's nearest matches, and name its class or call it unknown.

    Example: `kspd index query indexes/photos query.jpg -k 5 --html results.html`

    Args:
        images: Image files, or folders of them. A .npy or .npz file of vectors gives a query for each row.
        csv: Write a row for each query to this file, in place of the text. An unreadable image gets a row too.
        k: How many matches to list.
        box: Search for this part of the image alone: LEFT,TOP,RIGHT,BOTTOM in pixels. Repeat it to get
            an answer for each box.
        label: Search only the images with this label. Can be repeated.
        one_per_label: Keep only the best match of each label.
        where: Search only the images with this value in a column, as in store=north. Can be repeated.
        exclude_self: If an image is in the index, answer as if it were not.
    """
    from .._data import in_background, why_unreadable
    from .._index import BrowsableIndex, parse_box, parse_where

    write_page = page_writer(html)
    if not images:
        raise KSPDError(f"Name an image to search for, as in: kspd index query {folder} query.jpg")
    if csv is not None:
        if Path(csv).suffix.lower() != ".csv":
            raise KSPDError(f"--csv takes the name of a table, such as answers.csv, not {csv}.")
        _require_replaceable(absolute(csv))
    files, vectors = _files_in(images), _vectors_in(images)
    if vectors and (
        html or box or len(files) > len(images) or not all(Path(each).suffix.lower() in _ARRAYS for each in images)
    ):
        raise KSPDError("Vectors cannot be shown, cropped or mixed with images. Query with them alone.")
    problems = {}
    if csv and not vectors:
        problems = {file: why for file, why in zip(files, in_background(why_unreadable, files), strict=True) if why}
        files = [file for file in files if file not in problems]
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
        if vectors:
            results = index.query_many(vectors.values(), **options)
            answers = [_Answer(name, None, result) for name, result in zip(vectors, results, strict=True)]
        elif boxes:
            answers = [
                _Answer(file, part, result)
                for file in files
                for part, result in zip(boxes, index.query_boxes(file, boxes, **options), strict=True)
            ]
        else:
            results = index.query_many(files, **options)
            answers = [_Answer(file, None, result) for file, result in zip(files, results, strict=True)]
        write_page(lambda: _as_page(index, answers, rerank))
    if csv and is_main():
        _write_csv(absolute(csv), answers, problems)
        say(f"Wrote {len(answers):,} answers to {csv}. Unreadable images: {len(problems):,}.")
    if json:
        show_json([_as_json(*answer) for answer in answers])
    elif not csv:
        show("\n".join(_as_text(*answer) for answer in answers))
