"""What the server tells Prometheus."""

import time
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("kspd_requests", "Requests.", ["method", "route", "status"], registry=registry)
        self.seconds = Histogram("kspd_request_seconds", "Their times.", ["method", "route"], registry=registry)
        self.in_progress = Gauge("kspd_requests_in_progress", "Those that count against the queue.", registry=registry)
        self.answers = Counter("kspd_answers", "Queries, by whether they were known.", ["known"], registry=registry)
        sizes = [2**power for power in range(9)]
        self.batches = Histogram("kspd_batch_size", "Images embedded at once.", buckets=sizes, registry=registry)


class Counting:
    """Labels come from a fixed set and never from the request, which could otherwise make series without end."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            route = getattr(scope.get("route"), "path_format", "other")
            self._metrics.requests.labels(method, route, status).inc()
            self._metrics.seconds.labels(method, route).observe(time.perf_counter() - start)
