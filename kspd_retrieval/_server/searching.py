"""Defines the routes that search with a photograph, or with vectors."""

from typing import Annotated

from fastapi import APIRouter, Form, Response

from .._embedding import unit_vectors
from .._errors import KSPDError, RequestError
from .browsing import JPEG_RESPONSE
from .forms import BoxField, ImageField, only_fields, read_columns, read_upload
from .refusals import no_picture
from .schemas import Answer, Explanation, Vectors, file_name
from .service import Service

MAX_K = 1000
_WHERE = (
    "Search only the images with these values. "
    'Give COLUMN=VALUE, which may be repeated, or JSON such as {"store": ["north", "east"]}.'
)
_ONE_PER_LABEL = "Keep only the best match of each label."


def search_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["search"])

    query_fields = only_fields("image", "k", "where", "box", "one_per_label")

    @routes.post("/query", dependencies=[query_fields])
    async def query(
        image: ImageField,
        k: Annotated[int, Form(ge=1, le=MAX_K, description="The number of matches.")] = 10,
        where: Annotated[list[str] | None, Form(description=_WHERE)] = None,
        box: BoxField = None,
        one_per_label: Annotated[bool, Form(description=_ONE_PER_LABEL)] = False,
    ) -> Answer:
        """Name the photograph's class, or call it unknown, and list its nearest images."""
        columns = read_columns(where, "where")
        upload = await read_upload(image, box)
        result, embedding = await service.query(upload, k=k, where=columns, one_per_label=one_per_label)
        await service.keep(upload, embedding, result)
        return Answer.of(file_name(image.filename or ""), result)

    @routes.post("/search")
    async def search(request: Vectors) -> list[Answer]:
        """Query with embeddings that you already have."""
        dim = (await service.call(service.index.settings)).dim
        try:
            vectors = unit_vectors(request.vectors, dim, "The vectors")
        except KSPDError as error:
            raise RequestError(str(error)) from error
        results = await service.call(lambda: service.index.search(vectors, **request.model_dump(exclude={"vectors"})))
        return [Answer.of(str(number), result) for number, result in enumerate(results)]

    @routes.post("/preview", dependencies=[only_fields("image")], response_class=Response, responses=JPEG_RESPONSE)
    async def preview(image: ImageField) -> Response:
        """Return the photograph upright, as a JPEG of up to 2,048 px. It is for files that a browser cannot show."""
        return Response(await service.preview(await read_upload(image, None)), media_type="image/jpeg")

    @routes.post("/explain", dependencies=[only_fields("image", "id", "box")])
    async def explain(
        image: ImageField,
        id: Annotated[str, Form(description="The id of a stored image.")],
        box: BoxField = None,
    ) -> Explanation:
        """Show which regions make the photograph and a stored image alike."""
        explanation = await service.explain(await read_upload(image, box), id)
        if explanation is None:
            raise no_picture(id)
        return Explanation(query=explanation.query, match=explanation.match)

    return routes
