"""Collects the server's metrics for Prometheus."""

import time
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "kspd_requests",
            "The number of requests.",
            ["method", "route", "status"],
            registry=self.registry,
        )
        self.seconds = Histogram(
            "kspd_request_seconds",
            "The time taken to answer a request, in seconds.",
            ["method", "route"],
            registry=self.registry,
        )
        self.in_progress = Gauge(
            "kspd_requests_in_progress",
            "The number of requests in progress, which --max-queue limits.",
            registry=self.registry,
        )
        self.answers = Counter(
            "kspd_answers",
            "The number of queries, by whether their class was known.",
            ["known"],
            registry=self.registry,
        )
        self.batches = Histogram(
            "kspd_batch_size",
            "The number of images in one pass of the model.",
            buckets=[2**power for power in range(9)],
            registry=self.registry,
        )


class Counting:
    """Middleware that counts and times every request."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start = time.perf_counter()
        status = 500  # This stands if the application raises before it responds.

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            # Labels come from a fixed set. Otherwise clients could create any number of series.
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            route = getattr(scope.get("route"), "path_format", "other")
            self._metrics.requests.labels(method, route, status).inc()
            self._metrics.seconds.labels(method, route).observe(time.perf_counter() - start)
