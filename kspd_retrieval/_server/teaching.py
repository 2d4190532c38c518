"""Defines the routes that change an index: they add, relabel and remove images."""

from typing import Annotated

from fastapi import APIRouter, Form

from .forms import MAX_TEXT, BoxField, ImageField, only_fields, read_id, read_meta, read_upload
from .schemas import Count, ImageChange, ImageIds, ImagesChange, StoredImage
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
    routes = APIRouter(prefix="/v1", tags=["teach"])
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

    @routes.patch("/images")
    async def correct_images(change: ImagesChange) -> Count:
        """Give several images another label or other columns, as one change."""
        return Count(count=len(await service.call(index.correct, change.ids, change.given)))

    @routes.post("/images/remove")
    async def remove_images(request: ImageIds) -> Count:
        """Remove several images, as one change."""
        return Count(count=await service.call(lambda: index.remove(id=request.ids)))

    @routes.patch("/images/{id:path}")
    async def correct_image(id: str, change: ImageChange) -> StoredImage:
        """Give an image another label, or other columns."""
        await service.call(index.correct, [id], change.given)
        return StoredImage.of(await service.call(index.record, id))

    @routes.delete("/images/{id:path}")
    async def remove_image(id: str) -> StoredImage:
        """Remove an image from the index. If it was indexed from a file of yours, that stays."""
        record = await service.call(index.record, id)
        await service.call(lambda: index.remove(id=record.id))
        return StoredImage.of(record)

    return routes
