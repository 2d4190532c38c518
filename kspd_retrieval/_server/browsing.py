"""The routes that show what an index holds."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Response

from .._data import as_label, thumbnail
from .._errors import KSPDError, RequestError, unknown
from .._index import Catalogue, describe
from .._reports import as_jpeg
from .refusals import no_picture
from .schemas import Class, Classes, Images, Info, StoredImage
from .service import Service, item_with

_THUMBNAIL_SIDE = 320
_MOST_VALUES = 1000

Limit = Annotated[int, Query(ge=1, le=100, description="The size of a page.")]


def browsing_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["browse"])

    @routes.get("/info", response_model_exclude_unset=True)
    async def info() -> Info:
        """The index's size, model and calibration."""
        return Info(**await asyncio.to_thread(describe, service.store))

    @routes.get("/classes")
    async def classes(
        search: Annotated[str, Query(description="Only the labels that contain this, in any case.")] = "",
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Limit = 24,
    ) -> Classes:
        """The classes, in the order of their labels."""
        wanted = (as_label(search) or "").casefold()

        def work(catalogue: Catalogue) -> Classes:
            sizes = catalogue.class_sizes()
            labels = sorted((label for label in sizes if wanted in label.casefold()), key=str.casefold)
            shown = labels[offset : offset + limit]
            ids = catalogue.one_of_each(shown)
            page = [Class(label=label, count=sizes[label], image=ids.get(label)) for label in shown]
            return Classes(total=len(labels), classes=page)

        return await service.read(work)

    @routes.get("/columns")
    async def columns() -> list[str]:
        """The columns that `where` takes, besides `label` and `id`."""
        return sorted(await service.read(lambda catalogue: catalogue.columns()))

    @routes.get("/columns/{column:path}")
    async def column_values(column: str) -> list[str]:
        """Up to 1,000 of a column's values."""

        def work(catalogue: Catalogue) -> set[str]:
            if column != "label" and column not in (known := catalogue.columns()):
                raise RequestError(str(unknown("column", column, ["label", *known])))
            return catalogue.values_of(column)

        return sorted(await service.read(work))[:_MOST_VALUES]

    @routes.get("/images")
    async def images(
        label: Annotated[str, Query(description="Only this class's.")] = "",
        after: Annotated[int, Query(ge=-1, lt=2**63, description="The last page's `next`.")] = -1,
        limit: Limit = 24,
    ) -> Images:
        """The stored images, a page at a time."""
        items = await service.read(lambda catalogue: catalogue.listed(as_label(label), after, limit + 1))
        # As text, since JavaScript would round so large a number.
        following = str(items[limit - 1].row) if len(items) > limit else None
        return Images(images=list(map(StoredImage.of, items[:limit])), next=following)

    @routes.get("/images/{id:path}", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
    async def picture(id: str) -> Response:
        """A thumbnail of a stored image."""

        def work(catalogue: Catalogue) -> bytes:
            source = catalogue.picture_of(item_with(catalogue, id))
            try:
                return as_jpeg(thumbnail(source, _THUMBNAIL_SIDE))
            except KSPDError:
                raise no_picture(id) from None

        return Response(await service.read(work), media_type="image/jpeg")

    return routes
