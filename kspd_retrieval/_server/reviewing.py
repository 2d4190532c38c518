"""Defines the routes that list the kept queries, and turn them into what the index knows."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response

from .._errors import RequestError
from .._index import MADE, checked_label
from .browsing import JPEG_RESPONSE, Limit
from .schemas import KeptQueries, KeptQuery, Labelled, QueryIds, QueryLabel
from .service import Service


def reviewing_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1/queries", tags=["review"])
    kept = service.kept

    async def pictures(ids: list[str]) -> dict[str, tuple[bytes, bool]]:
        found = await service.call(kept.pictures, ids)
        if gone := [id for id in ids if id not in found]:
            raise HTTPException(404, f"No kept query has the id {gone[0]!r}. It may have expired.")
        return found

    @routes.get("")
    async def kept_queries(
        everything: Annotated[bool, Query(description="Also list those that were answered, and not sampled.")] = False,
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Limit = 24,
    ) -> KeptQueries:
        """List the doubtful queries, and a random fifth of all, in groups of alike ones. It needs `--keep-queries`."""
        undone = [change["id"] for change in await service.call(service.index.history) if change["undone"]]
        groups = await service.call(kept.groups, everything, undone)
        shown = [
            [KeptQuery.model_validate(each._asdict()) for each in group] for group in groups[offset : offset + limit]
        ]
        return KeptQueries(days=kept.days, total=len(groups), groups=shown)

    @routes.post("/label")
    async def label_queries(request: QueryLabel) -> Labelled:
        """Add kept queries to the index under a label, as one change. The sampled ones also calibrate it."""
        if not (label := checked_label(request.label)):
            raise RequestError("The label is blank. Give the class that these queries show.")
        found = (await pictures(request.ids)).values()
        contents, sampled = [content for content, _ in found], [content for content, is_sampled in found if is_sampled]
        ids = await service.call(service.index.teach_queries, contents, sampled, label)
        await service.call(kept.mark, request.ids, next(iter(MADE.get() or ()), "labelled"))
        return Labelled(images=ids)

    @routes.post("/dismiss", status_code=204)
    async def dismiss_queries(request: QueryIds) -> None:
        """Take kept queries off the list."""
        await service.call(kept.mark, request.ids, "dismissed")

    @routes.post("/restore", status_code=204)
    async def restore_queries(request: QueryIds) -> None:
        """Put kept queries back on the list."""
        await service.call(kept.mark, request.ids, None)

    @routes.delete("/{id}", status_code=204)
    async def delete_query(id: str) -> None:
        """Delete a kept query at once."""
        await service.call(kept.delete, [id])

    @routes.get("/{id}", response_class=Response, responses=JPEG_RESPONSE)
    async def kept_picture(id: str) -> Response:
        """Return a kept query, as a JPEG file."""
        return Response((await pictures([id]))[id][0], media_type="image/jpeg")

    return routes
