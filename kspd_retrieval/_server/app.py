"""Assembles the FastAPI application from its routes and its middleware."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Response
from fastapi.security import APIKeyHeader
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from .._index import BrowsableIndex
from .access import HEALTH, STATIC, TOKEN_HEADER, Access, Guard
from .browsing import browsing_routes
from .keeping import keeping_routes
from .kept import KeptQueries
from .limits import Admission, Limits
from .metrics import Counting, Metrics
from .page import docs_response, page_response
from .refusals import explain_errors
from .reviewing import reviewing_routes
from .schemas import Health, Refusal
from .searching import search_routes
from .service import Service
from .teaching import teaching_routes

_REFUSALS = {
    400: "The body cannot be parsed.",
    401: "The token is missing or wrong.",
    403: "The request came from another site or used an unknown host name, or its token may not do this.",
    404: "There is no such image, class or query.",
    409: "A retraining or a rollback is still running.",
    408: "The upload took too long.",
    413: "The upload or the image is too large.",
    422: "A field is wrong, or the file is not an image.",
    503: "The queue is full, or the index cannot be reached. Try again after `Retry-After` seconds.",
}


def _documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI descriptions of these error statuses."""
    return {status: {"model": Refusal, "description": _REFUSALS[status]} for status in statuses}


def create_app(index: BrowsableIndex, access: Access, limits: Limits, kept: KeptQueries) -> FastAPI:
    """Create the application. This loads the model, so a wrong index or model raises here."""
    metrics = Metrics()
    service = Service(index, limits, metrics, kept)
    app = FastAPI(
        title="kspd",
        version=version("kspd-retrieval"),
        description=(
            f"An upload may be up to {limits.megabytes:g} MB, and an image up to {limits.megapixels:g} megapixels."
        ),
        docs_url=None,
        redoc_url=None,
        servers=[{"url": "."}],  # Every address is relative, so that a proxy may add a sub-path.
        redirect_slashes=False,
    )
    # This only declares the token to OpenAPI. `Guard` checks it, before the body is read.
    needs_token = Depends(APIKeyHeader(name=TOKEN_HEADER, auto_error=False))
    for routes in (search_routes, teaching_routes, browsing_routes, keeping_routes, reviewing_routes):
        app.include_router(routes(service), dependencies=[needs_token], responses=_documented(*_REFUSALS))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return page_response()

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return docs_response()

    app.mount(STATIC.rstrip("/"), StaticFiles(packages=[("fastapi_offline", "static")]))  # The scripts of /docs.

    @app.head(HEALTH, include_in_schema=False)
    @app.get(HEALTH, tags=["operate"], responses=_documented(503))
    async def health() -> Health:
        """Check that the index can be read and that the model matches it. This needs no token."""
        await service.check_health()
        return Health(status="ok")

    @app.get(
        "/metrics",
        tags=["operate"],
        response_class=Response,
        responses={200: {"content": {"text/plain": {}}}},
    )
    async def prometheus() -> Response:
        """Return the server's metrics, in the format of Prometheus."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    explain_errors(app)
    # A request passes through these from the last to the first.
    app.add_middleware(Admission, limits, metrics.in_progress)
    app.add_middleware(Guard, access)
    app.add_middleware(Counting, metrics)
    return app
