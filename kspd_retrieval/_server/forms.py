"""Declares and parses the form fields of the routes that take a photograph."""

import json
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any

from fastapi import Depends, File, Form, Request, UploadFile

from .._errors import RequestError, unknown
from .._index import parse_box, parse_where
from .service import Upload

MAX_TEXT = 256
MAX_COLUMNS = 32
_REPEATABLE_FIELDS = ("where", "meta")

_IMAGE = "A JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or HEIC file."
_BOX = "Use only this part of the image: LEFT,TOP,RIGHT,BOTTOM, in pixels of the upright picture."
ImageField = Annotated[UploadFile, File(description=_IMAGE)]
BoxField = Annotated[str | None, Form(description=_BOX, max_length=200)]


def only_fields(*names: str) -> Any:
    """Return a route dependency that refuses unknown and repeated fields.

    FastAPI would silently ignore a misspelt field, and all but the last value of a repeated one.
    """

    async def check(request: Request) -> None:
        form = await request.form()
        for name in form:
            if name not in names:
                raise RequestError(str(unknown("field", name, names)))
            if name not in _REPEATABLE_FIELDS and len(form.getlist(name)) > 1:
                raise RequestError(f"The field {name} is given more than once. Send a separate request for each value.")

    return Depends(check)


def read_id(id: str | None) -> str | None:
    if id and (not id.strip().isprintable() or id.strip() in (".", "..")):
        raise RequestError(
            f"The id {id!r} cannot be part of a URL. Use printable characters, and not just one or two dots."
        )
    return id


async def read_upload(image: UploadFile, box: str | None) -> Upload:
    return Upload(await image.read(), parse_box(box, "box") if box else None)


def read_columns(fields: list[str] | None, name: str) -> dict[str, list[str]]:
    """Parse the values of the repeatable field `name` into a list of values for each column.

    Each is COLUMN=VALUE, or a JSON object that maps columns to a value or a list of values.
    """
    columns: dict[str, list[str]] = {}
    for field in fields or []:
        field = field.strip()
        if not field:
            continue
        given = _from_json(field, name) if field.startswith("{") else parse_where([field], name)
        for column, values in given.items():
            columns.setdefault(column, []).extend(values)
    texts = chain(columns, *columns.values())
    if len(columns) > MAX_COLUMNS or any(len(text) > MAX_TEXT for text in texts):
        raise RequestError(
            f"{name} takes up to {MAX_COLUMNS} columns, with names and values of up to {MAX_TEXT} characters."
        )
    return columns


def read_meta(fields: list[str] | None) -> dict[str, str]:
    """Parse the field `meta`, which has one value for each column."""
    meta = {}
    for column, values in read_columns(fields, "meta").items():
        if len(values) != 1 or column.strip() in ("", "id", "label"):
            raise RequestError(
                f"meta cannot take the column {column!r}. "
                "Each column needs exactly one value, and a name other than id and label."
            )
        meta[column] = values[0]
    return meta


def _from_json(field: str, name: str) -> dict[str, list[str]]:
    with suppress(ValueError, RecursionError):
        given = json.loads(field, parse_int=str, parse_float=str)
        # JSON can spell a lone surrogate, which cannot be stored. Encoding one raises.
        json.dumps(given, ensure_ascii=False).encode()
        columns = {}
        for column, value in given.items():
            columns[column] = value if isinstance(value, list) else [value]
        if all(isinstance(value, str) for value in chain.from_iterable(columns.values())):
            return columns
    raise RequestError(
        f'{name} takes COLUMN=VALUE, or a JSON object of strings and numbers, such as {{"store": "north"}}.'
    )
