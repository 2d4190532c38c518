"""Defines the routes that list and show what an index contains."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from .._data import as_label, thumbnail
from .._errors import KSPDError, RequestError, unknown
from .._index import Catalogue, describe
from .._reports import as_jpeg
from .refusals import no_picture
from .schemas import Class, Classes, Images, Info, StoredImage
from .service import Service, item_with

_THUMBNAIL_SIDE = 320
_MAX_VALUES = 1000

Limit = Annotated[int, Query(ge=1, le=100, description="The largest number of entries on a page.")]
_SEARCH = "List only the labels that contain this text, ignoring case."
_AFTER = "The `next` of the previous page."
_JPEG_RESPONSE: dict[int | str, dict[str, Any]] = {200: {"content": {"image/jpeg": {}}}}


def browsing_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["browse"])

    @routes.get("/info", response_model_exclude_unset=True)
    async def info() -> Info:
        """Return the index's size, model and calibration."""
        return Info(**await asyncio.to_thread(describe, service.store))

    @routes.get("/classes")
    async def classes(
        search: Annotated[str, Query(description=_SEARCH)] = "",
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Limit = 24,
    ) -> Classes:
        """List the classes in the order of their labels, a page at a time."""
        wanted = (as_label(search) or "").casefold()

        def work(catalogue: Catalogue) -> Classes:
            sizes = catalogue.class_sizes()
            labels = [label for label in sizes if wanted in label.casefold()]
            labels.sort(key=str.casefold)
            shown = labels[offset : offset + limit]
            examples = catalogue.one_of_each(shown)
            page = []
            for label in shown:
                page.append(Class(label=label, count=sizes[label], image=examples.get(label)))
            return Classes(total=len(labels), classes=page)

        return await service.read(work)

    @routes.get("/columns")
    async def columns() -> list[str]:
        """List the columns that `where` can filter on, besides `label` and `id`."""
        return sorted(await service.read(lambda catalogue: catalogue.columns()))

    @routes.get("/columns/{column:path}")
    async def column_values(column: str) -> list[str]:
        """List up to 1,000 of a column's distinct values."""

        def work(catalogue: Catalogue) -> set[str]:
            if column != "label":
                known = catalogue.columns()
                if column not in known:
                    raise RequestError(str(unknown("column", column, ["label", *known])))
            return catalogue.values_of(column)

        return sorted(await service.read(work))[:_MAX_VALUES]

    @routes.get("/images")
    async def images(
        label: Annotated[str, Query(description="List only the images with this label.")] = "",
        after: Annotated[int, Query(ge=-1, lt=2**63, description=_AFTER)] = -1,
        limit: Limit = 24,
    ) -> Images:
        """List the stored images, a page at a time."""
        # Asking for one more than the limit shows whether another page follows.
        wanted = as_label(label)
        items = await service.read(lambda catalogue: catalogue.listed(wanted, after, limit + 1))
        # The row is sent as text, since JavaScript would round so large a number.
        following = str(items[limit - 1].row) if len(items) > limit else None
        return Images(images=list(map(StoredImage.of, items[:limit])), next=following)

    @routes.get("/images/{id:path}", response_class=Response, responses=_JPEG_RESPONSE)
    async def picture(id: str) -> Response:
        """Return a thumbnail of a stored image, as a JPEG file."""

        def work(catalogue: Catalogue) -> bytes:
            source = catalogue.picture_of(item_with(catalogue, id))
            try:
                return as_jpeg(thumbnail(source, _THUMBNAIL_SIDE))
            except KSPDError:
                raise no_picture(id) from None

        return Response(await service.read(work), media_type="image/jpeg")

    return routes
