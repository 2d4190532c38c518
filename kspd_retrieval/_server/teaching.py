"""Defines the routes that change an index: they add, relabel and remove images."""

from typing import Annotated

from fastapi import APIRouter, Depends, Form
from fastapi.security import HTTPBearer

from .forms import MAX_TEXT, BoxField, ImageField, only_fields, read_id, read_meta, read_upload
from .schemas import NewLabel, StoredImage
from .service import Service

_LABEL = "The image's class, which may be a new one."
_ID = (
    "The image's id. An image that was added under this id before is replaced. "
    "If it is left out, the server creates one."
)
_META = (
    "The image's other columns, which `where` can filter on. "
    'Give COLUMN=VALUE, which may be repeated, or JSON such as {"store": "north"}.'
)


def teaching_routes(service: Service) -> APIRouter:
    # This only declares the token to OpenAPI. `Guard` checks it, before the body is read.
    needs_token = Depends(HTTPBearer(auto_error=False))
    routes = APIRouter(prefix="/v1", tags=["teach"], dependencies=[needs_token])
    index = service.index

    image_fields = only_fields("image", "label", "id", "meta", "box")

    @routes.post("/images", status_code=201, dependencies=[image_fields])
    async def add_image(
        image: ImageField,
        label: Annotated[str | None, Form(max_length=MAX_TEXT, description=_LABEL)] = None,
        id: Annotated[str | None, Form(max_length=MAX_TEXT // 2, description=_ID)] = None,
        meta: Annotated[list[str] | None, Form(description=_META)] = None,
        box: BoxField = None,
    ) -> StoredImage:
        """Add a photograph. The index keeps a copy. Sending the same file again only updates it."""
        upload = await read_upload(image, box)
        return StoredImage.of(await service.add(upload, label, read_id(id), read_meta(meta)))

    @routes.patch("/images/{id:path}")
    async def correct_label(id: str, change: NewLabel) -> StoredImage:
        """Give an image another label."""
        await service.call(index.relabel, id, change.label)
        return StoredImage.of(await service.call(index.record, id))

    @routes.delete("/images/{id:path}")
    async def remove_image(id: str) -> StoredImage:
        """Remove an image from the index. If it was indexed from a file of yours, that stays."""
        record = await service.call(index.record, id)
        await service.call(lambda: index.remove(id=record.id))
        return StoredImage.of(record)

    return routes
