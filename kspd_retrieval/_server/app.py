"""Assembles the FastAPI application from its routes and its middleware."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from .._index import BrowsableIndex
from .access import HEALTH, Access, Guard
from .browsing import browsing_routes
from .keeping import keeping_routes
from .kept import KeptQueries
from .limits import Admission, Limits
from .metrics import Counting, Metrics
from .page import page_response
from .refusals import explain_errors
from .reviewing import reviewing_routes
from .schemas import Health, Refusal
from .searching import search_routes
from .service import Service
from .teaching import teaching_routes

_REFUSALS = {
    400: "The body cannot be parsed.",
    401: "The token is missing or wrong.",
    403: "The request came from another site or used an unknown host name, or the server is read-only.",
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
    # FastAPIOffline serves the scripts of /docs itself, where FastAPI would use another site's.
    app = FastAPIOffline(
        title="kspd",
        version=version("kspd-retrieval"),
        description=(
            f"An upload may be up to {limits.megabytes:g} MB, and an image up to {limits.megapixels:g} megapixels."
        ),
        redoc_url=None,
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},
    )
    for routes in (search_routes, teaching_routes, browsing_routes, keeping_routes, reviewing_routes):
        app.include_router(routes(service), responses=_documented(*_REFUSALS))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return page_response()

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
