"""Limits the size of an upload, and the number of requests that are in progress at once."""

import asyncio
from dataclasses import dataclass

from fastapi import HTTPException
from prometheus_client import Gauge
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._data import MAX_PIXELS
from .._errors import require_between, require_count
from .refusals import refusal

# Without a deadline, a slow upload could keep its place in the queue and delay a shutdown for ever.
SECONDS_FOR_AN_UPLOAD = 120


@dataclass(frozen=True)
class Limits:
    """The limits of one server.

    Attributes:
        megabytes: The largest body of a request.
        megapixels: The largest image.
        queue: How many requests under /v1 may be in progress at once.
    """

    megabytes: float
    megapixels: float
    queue: int

    def __post_init__(self) -> None:
        require_between("--max-megabytes", self.megabytes, 0.001, 1000)
        require_between("--max-megapixels", self.megapixels, 0.001, MAX_PIXELS / 10**6)
        require_count("--max-queue", self.queue)


class Admission:
    """Middleware that enforces the limits on requests under /v1.

    It refuses a request before reading its body, or as soon as the body turns out too large.
    """

    def __init__(self, app: ASGIApp, limits: Limits, gauge: Gauge) -> None:
        self._app = app
        self._limits = limits
        self._in_progress = 0
        self._max_bytes = limits.megabytes * 10**6
        self._too_large = f"The upload is over {limits.megabytes:g} MB. Shrink the image first."
        gauge.set_function(lambda: self._in_progress)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["path"].startswith("/v1/"):
            await self._app(scope, receive, send)
        elif int(Headers(scope=scope).get("content-length", 0)) > self._max_bytes:
            await refusal(413, self._too_large)(scope, receive, send)
        elif self._in_progress >= self._limits.queue:
            response = refusal(503, "The server has too many requests. Try again in a moment.")
            await response(scope, receive, send)
        else:
            self._in_progress += 1
            try:
                await self._app(scope, self._bounded(receive), send)
            finally:
                self._in_progress -= 1

    def _bounded(self, receive: Receive) -> Receive:
        """Wrap `receive` with limits on time and size. A chunked body states no length up front."""
        received = 0
        deadline = asyncio.get_running_loop().time() + SECONDS_FOR_AN_UPLOAD

        async def receive_some() -> Message:
            nonlocal received
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                detail = f"The upload took over {SECONDS_FOR_AN_UPLOAD} s. Send it again."
                raise HTTPException(408, detail) from None
            received += len(message.get("body", b""))
            if received > self._max_bytes:
                raise HTTPException(413, self._too_large)
            return message

        return receive_some
