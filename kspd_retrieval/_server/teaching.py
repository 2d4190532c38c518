"""The routes that change an index."""

from typing import Annotated

from fastapi import APIRouter, Depends, Form
from fastapi.security import HTTPBearer

from .forms import MAX_TEXT, BoxField, ImageField, only_fields, read_id, read_meta, read_upload
from .schemas import NewLabel, StoredImage
from .service import Service

_ID = "An image that was added under this id before is replaced. With none, the server makes one."
_META = 'Its columns, for `where`: COLUMN=VALUE, which may be repeated, or JSON such as {"store": "north"}.'


def teaching_routes(service: Service) -> APIRouter:
    # This only declares the token to OpenAPI. `Guard` has checked it before the body is read.
    routes = APIRouter(prefix="/v1", tags=["teach"], dependencies=[Depends(HTTPBearer(auto_error=False))])

    @routes.post("/images", status_code=201, dependencies=[only_fields("image", "label", "id", "meta", "box")])
    async def add_image(
        image: ImageField,
        label: Annotated[str | None, Form(max_length=MAX_TEXT, description="A new class, or one that exists.")] = None,
        id: Annotated[str | None, Form(max_length=MAX_TEXT // 2, description=_ID)] = None,
        meta: Annotated[list[str] | None, Form(description=_META)] = None,
        box: BoxField = None,
    ) -> StoredImage:
        """Add a photograph, of which the index keeps a copy. Sending the same file again only updates it."""
        return StoredImage.of(await service.add(await read_upload(image, box), label, read_id(id), read_meta(meta)))

    @routes.patch("/images/{id:path}")
    async def correct_label(id: str, change: NewLabel) -> StoredImage:
        """Give an image another label."""
        return StoredImage.of(await service.relabel(id, change.label))

    @routes.delete("/images/{id:path}")
    async def remove_image(id: str) -> StoredImage:
        """Drop an image from the index. A file of your own stays on its disk."""
        return StoredImage.of(await service.remove(id))

    return routes
