"""The application: its routes, and the layers that every request passes on its way to them."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from .._index import Store
from .access import HEALTH, Access, Guard
from .browsing import browsing_routes
from .limits import Admission, Limits
from .metrics import Counting, Metrics
from .page import page_response
from .refusals import explain_errors
from .schemas import Health, Refusal
from .searching import search_routes
from .service import Service
from .teaching import teaching_routes

_REFUSALS = {
    400: "The body cannot be parsed.",
    401: "The token is missing or wrong.",
    403: "The request came from another site's page or under a foreign name, or the server is read-only.",
    404: "There is no such image.",
    408: "The upload took too long.",
    413: "The upload or the image is too large.",
    422: "A field is wrong, or the file is no image.",
    503: "The queue is full, or the index cannot be reached. Try again after `Retry-After` seconds.",
}


def _documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Refusal, "description": _REFUSALS[status]} for status in statuses}


def create_app(store: Store, access: Access, limits: Limits) -> FastAPI:
    """It loads the model, and so fails here if the index or the model is wrong."""
    metrics = Metrics()
    service = Service(store, limits, metrics)
    # This FastAPI serves the scripts of /docs itself. A plain one would have the browser fetch them from elsewhere.
    app = FastAPIOffline(
        title="kspd",
        version=version("kspd-retrieval"),
        description=f"An upload may take {limits.megabytes:g} MB, and an image {limits.megapixels:g} megapixels.",
        redoc_url=None,
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},
    )
    for routes in (search_routes, teaching_routes, browsing_routes):
        app.include_router(routes(service), responses=_documented(*_REFUSALS))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return page_response()

    @app.head(HEALTH, include_in_schema=False)
    @app.get(HEALTH, tags=["operate"], responses=_documented(503))
    async def health() -> Health:
        """Whether the index can be read, and the model is its own. This needs no token."""
        await service.check_health()
        return Health(status="ok")

    @app.get("/metrics", tags=["operate"], response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus() -> Response:
        """Metrics for Prometheus."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    explain_errors(app)
    # The last is the outermost.
    app.add_middleware(Admission, limits, metrics.in_progress)
    app.add_middleware(Guard, access)
    app.add_middleware(Counting, metrics)
    return app
