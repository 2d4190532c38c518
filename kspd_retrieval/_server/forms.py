"""The fields of the routes that take a photograph."""

import json
from typing import Annotated, Any

from fastapi import Depends, File, Form, Request, UploadFile

from .._errors import RequestError, unknown
from .._index import parse_box, parse_where
from .service import Upload

MAX_TEXT, MAX_COLUMNS = 256, 32

ImageField = Annotated[UploadFile, File(description="A JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or HEIC file.")]
BoxField = Annotated[
    str | None,
    Form(description="Use this part alone: LEFT,TOP,RIGHT,BOTTOM, in pixels of the upright picture.", max_length=200),
]


def only_fields(*names: str) -> Any:
    """A route's dependency. FastAPI would pass over a misspelt field, and over all but the last of a repeated one."""

    async def check(request: Request) -> None:
        form = await request.form()
        for name in form:
            if name not in names:
                raise RequestError(str(unknown("field", name, names)))
            if name not in ("where", "meta") and len(form.getlist(name)) > 1:
                raise RequestError(f"The field {name} is given more than once. Send a request for each.")

    return Depends(check)


def read_id(id: str | None) -> str | None:
    if id and (not id.strip().isprintable() or id.strip() in (".", "..")):
        raise RequestError(f"The id {id!r} could not stand in a URL. Use printable characters, and not just dots.")
    return id


async def read_upload(image: UploadFile, box: str | None) -> Upload:
    return Upload(await image.read(), parse_box(box, "box") if box else None)


def read_columns(fields: list[str] | None, name: str) -> dict[str, list[str]]:
    """Each field is COLUMN=VALUE, or a JSON object of columns with a value or a list of values."""
    columns: dict[str, list[str]] = {}
    for field in filter(None, map(str.strip, fields or [])):
        given = _from_json(field, name) if field.startswith("{") else parse_where([field], name)
        for column, values in given.items():
            columns.setdefault(column, []).extend(values)
    texts = [text for column, values in columns.items() for text in (column, *values)]
    if len(columns) > MAX_COLUMNS or any(len(text) > MAX_TEXT for text in texts):
        raise RequestError(f"{name} takes up to {MAX_COLUMNS} columns, and texts of up to {MAX_TEXT} characters.")
    return columns


def read_meta(fields: list[str] | None) -> dict[str, str]:
    columns = read_columns(fields, "meta")
    for column, values in columns.items():
        if len(values) != 1 or column.strip() in ("", "id", "label"):
            raise RequestError(f"meta takes one value for each column besides id and label, so {column!r} is wrong.")
    return {column: value for column, (value,) in columns.items()}


def _from_json(field: str, name: str) -> dict[str, list[str]]:
    try:
        given = json.loads(field, parse_int=str, parse_float=str)
        json.dumps(given, ensure_ascii=False).encode()  # JSON can spell half of a character, which nothing can store.
        columns = {column: value if isinstance(value, list) else [value] for column, value in given.items()}
        if all(isinstance(value, str) for values in columns.values() for value in values):
            return columns
    except (ValueError, RecursionError):
        pass
    raise RequestError(f'{name} takes COLUMN=VALUE, or JSON of texts and numbers such as {{"store": "north"}}.')
