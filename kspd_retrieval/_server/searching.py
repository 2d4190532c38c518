"""The routes that search with a photograph."""

from typing import Annotated

from fastapi import APIRouter, Form

from .._index import Filter, Request
from .forms import BoxField, ImageField, only_fields, read_columns, read_upload
from .refusals import no_picture
from .schemas import Answer, Candidate, Explanation, FoundImage, file_name
from .service import Service

MAX_K = 1000
_WHERE = 'COLUMN=VALUE, which may be repeated, or JSON such as {"store": ["north", "east"]}. Only those images count.'


def search_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["search"])

    @routes.post("/query", dependencies=[only_fields("image", "k", "where", "box", "one_per_label")])
    async def query(
        image: ImageField,
        k: Annotated[int, Form(ge=1, le=MAX_K, description="How many matches.")] = 10,
        where: Annotated[list[str] | None, Form(description=_WHERE)] = None,
        box: BoxField = None,
        one_per_label: Annotated[bool, Form(description="Keep only each label's best match.")] = False,
    ) -> Answer:
        """Name the photograph's class, or call it unknown, and list its nearest images."""
        request = Request(k, Filter.of(None, read_columns(where, "where")), one_per_label)
        result = await service.query(await read_upload(image, box), request)
        return Answer(
            query=file_name(image.filename or ""),
            label=result.label,
            probability=result.probability,
            known=result.known,
            confidence=result.confidence,
            candidates=list(map(Candidate.model_validate, result.candidates)),
            matches=list(map(FoundImage.of_match, result.matches)),
        )

    @routes.post("/explain", dependencies=[only_fields("image", "id", "box")])
    async def explain(
        image: ImageField, id: Annotated[str, Form(description="A stored image.")], box: BoxField = None
    ) -> Explanation:
        """Show which regions make the photograph and a stored image alike."""
        pictures = await service.explain(await read_upload(image, box), id)
        if pictures is None:
            raise no_picture(id)
        return Explanation(query=pictures[0], match=pictures[1])

    return routes
