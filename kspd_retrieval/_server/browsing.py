"""Defines the routes that list and show what an index contains."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from .._data import as_label, thumbnail
from .._errors import KSPDError, RequestError, unknown
from .._reports import as_jpeg
from .refusals import no_picture
from .schemas import Class, Classes, Images, Info, Session, StoredImage, file_name
from .service import Service

_THUMBNAIL_SIDE = 320
_MAX_VALUES = 1000

Limit = Annotated[int, Query(ge=1, le=100, description="The largest number of entries on a page.")]
_SEARCH = "List only the classes that have all these words in their labels or columns, ignoring case."
_AFTER = "The `next` of the previous page."
JPEG_RESPONSE: dict[int | str, dict[str, Any]] = {200: {"content": {"image/jpeg": {}}}}


def browsing_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["browse"])
    index = service.index

    @routes.get("/session")
    async def session(request: Request) -> Session:
        """Say what this client may do."""
        return Session(may=request.scope["right"].name, keeps_queries=bool(service.kept.days))

    @routes.get("/info", response_model_exclude_unset=True)
    async def info() -> Info:
        """Return the index's size, model and calibration."""
        facts = await service.call(index.quick_info)
        return Info.model_validate(facts | {"missing_files": list(map(file_name, facts["missing_files"]))})

    @routes.get("/classes")
    async def classes(
        search: Annotated[str, Query(description=_SEARCH)] = "",
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Limit = 24,
    ) -> Classes:
        """List the classes in the order of their labels, a page at a time. One whose label is `search` comes first."""
        words = (as_label(search) or "").casefold().split()

        def matches(each: dict[str, Any]) -> bool:
            text = " ".join([each["label"], *each["former_labels"], *each["meta"].values()]).casefold()
            return all(word in text for word in words)

        found = [each for each in await service.call(index.classes) if matches(each)]
        found.sort(key=lambda each: each["label"].casefold().split() != words)
        shown = found[offset : offset + limit]
        examples = await service.call(index.examples, {each["label"]: each["count"] for each in shown})
        return Classes(total=len(found), classes=[Class(**each, image=examples.get(each["label"])) for each in shown])

    @routes.get("/columns")
    async def columns() -> list[str]:
        """List the columns that `where` can filter on, besides `label` and `id`."""
        return sorted(await service.call(index.columns))

    @routes.get("/columns/{column:path}")
    async def column_values(column: str) -> list[str]:
        """List up to 1,000 of a column's distinct values."""
        if column == "label":
            return sorted(await service.call(index.class_sizes))[:_MAX_VALUES]
        known = await service.call(index.columns)
        if column not in known:
            raise RequestError(str(unknown("column", column, ["label", *known])))
        return sorted(await service.call(index.columns, column))[:_MAX_VALUES]

    @routes.get("/images")
    async def images(
        label: Annotated[str, Query(description="List only the images with this label.")] = "",
        unlabelled: Annotated[bool, Query(description="List only the images with no label.")] = False,
        after: Annotated[int, Query(ge=-1, lt=2**63, description=_AFTER)] = -1,
        limit: Limit = 24,
    ) -> Images:
        """List the stored images, a page at a time."""
        records, following = await service.call(index.page, "" if unlabelled else as_label(label), after, limit)
        # It is sent as text, since JavaScript would round so large a number.
        return Images(images=list(map(StoredImage.of, records)), next=None if following is None else str(following))

    @routes.get("/images/{id:path}", response_class=Response, responses=JPEG_RESPONSE)
    async def picture(id: str) -> Response:
        """Return a thumbnail of a stored image, as a JPEG file."""
        source = await service.call(index.image, id)
        try:
            small = await service.decoding(thumbnail, source, _THUMBNAIL_SIDE)
        except KSPDError:
            raise no_picture(id) from None
        return Response(as_jpeg(small), media_type="image/jpeg")

    return routes
