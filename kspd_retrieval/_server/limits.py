"""How much a server takes on: the size of an upload, and the number of requests."""

import asyncio
from dataclasses import dataclass

from fastapi import HTTPException
from prometheus_client import Gauge
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._data import MAX_PIXELS, has_more_pixels
from .._errors import require_between, require_count
from .refusals import refusal

# An upload that trickles would hold its place in the queue for ever, and hold up a shutdown.
SECONDS_FOR_AN_UPLOAD = 120


@dataclass(frozen=True)
class Limits:
    """`queue` is the number of requests under /v1 that may be in progress."""

    megabytes: float
    megapixels: float
    queue: int

    def __post_init__(self) -> None:
        require_between("--max-megabytes", self.megabytes, 0.001, 1000)
        require_between("--max-megapixels", self.megapixels, 0.001, MAX_PIXELS / 10**6)
        require_count("--max-queue", self.queue)

    def check_pixels(self, content: bytes) -> None:
        if has_more_pixels(content, self.megapixels * 10**6):
            raise HTTPException(413, f"The image has over {self.megapixels:g} megapixels. Shrink it first.")


class Admission:
    """Refuses a request before its body is read, or as soon as that turns out too large."""

    def __init__(self, app: ASGIApp, limits: Limits, gauge: Gauge) -> None:
        self._app, self._limits, self._in_progress = app, limits, 0
        self._most_bytes = limits.megabytes * 10**6
        self._too_large = f"The upload is over {limits.megabytes:g} MB. Shrink the image first."
        gauge.set_function(lambda: self._in_progress)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["path"].startswith("/v1/"):
            await self._app(scope, receive, send)
        elif int(Headers(scope=scope).get("content-length", 0)) > self._most_bytes:
            await refusal(413, self._too_large)(scope, receive, send)
        elif self._in_progress >= self._limits.queue:
            await refusal(503, "The server has too many requests. Try again in a moment.")(scope, receive, send)
        else:
            self._in_progress += 1
            try:
                await self._app(scope, self._bounded(receive), send)
            finally:
                self._in_progress -= 1

    def _bounded(self, receive: Receive) -> Receive:
        """A body that is sent in chunks states no length."""
        received, deadline = 0, asyncio.get_running_loop().time() + SECONDS_FOR_AN_UPLOAD

        async def receive_some() -> Message:
            nonlocal received
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"The upload took over {SECONDS_FOR_AN_UPLOAD} s. Send it again.") from None
            received += len(message.get("body", b""))
            if received > self._most_bytes:
                raise HTTPException(413, self._too_large)
            return message

        return receive_some
