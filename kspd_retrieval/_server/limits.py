"""Limits the size of an upload, and the number of requests that are in progress at once."""

import asyncio
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass

from fastapi import HTTPException
from prometheus_client import Gauge
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from .._data import MAX_PIXELS
from .._errors import require_between, require_count
from .refusals import refusal

# Without a deadline, a slow upload could keep its memory and delay a shutdown for ever.
SECONDS_FOR_AN_UPLOAD, SECONDS_OF_SILENCE = 120, 20
_BUSY = "The server has too many requests. Try again in a moment."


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

    A request takes its place in the queue only once its body has arrived, so slow uploads keep nobody waiting.
    """

    def __init__(self, app: ASGIApp, limits: Limits, gauge: Gauge) -> None:
        self._app = app
        self._limits = limits
        self._in_progress = self._bytes_held = 0
        self._max_bytes = limits.megabytes * 10**6
        self._too_large = f"The upload is over {limits.megabytes:g} MB. Shrink the image first."
        gauge.set_function(lambda: self._in_progress)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith("/v1/"):
            return await self._app(scope, receive, send)
        if int(Headers(scope=scope).get("content-length", 0)) > self._max_bytes:
            return await refusal(413, self._too_large)(scope, receive, send)
        body = deque[Message]()
        with ExitStack() as held:
            try:
                await self._read(receive, body, held)
                if self._in_progress >= self._limits.queue:
                    raise HTTPException(503, _BUSY)
            except HTTPException as error:
                return await refusal(error.status_code, error.detail)(scope, receive, send)

            async def replay() -> Message:
                return body.popleft() if body else await receive()

            self._in_progress += 1
            try:
                return await self._app(scope, replay, send)
            finally:
                self._in_progress -= 1

    def _release(self, size: int) -> None:
        self._bytes_held -= size

    async def _read(self, receive: Receive, body: deque[Message], held: ExitStack) -> None:
        """A chunked body states no length up front. All bodies together get as much memory as a full queue's."""
        loop, received = asyncio.get_running_loop(), 0
        deadline = loop.time() + SECONDS_FOR_AN_UPLOAD
        held.callback(lambda: self._release(received))
        while not body or body[-1].get("more_body"):
            try:
                async with asyncio.timeout_at(min(deadline, loop.time() + SECONDS_OF_SILENCE)):
                    body.append(await receive())
            except TimeoutError:
                raise HTTPException(408, "The upload stalled, or was too slow. Send it again.") from None
            size = len(body[-1].get("body", b""))
            received, self._bytes_held = received + size, self._bytes_held + size
            if received > self._max_bytes:
                raise HTTPException(413, self._too_large)
            if self._bytes_held > (self._limits.queue + 1) * self._max_bytes:
                raise HTTPException(503, _BUSY)


class Impatient(H11Protocol):
    """Closes a connection that does not finish a request's headers in time, which uvicorn would keep for ever."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        self._await_headers()
        super().on_response_complete()

    def _await_headers(self) -> None:
        if self._timer:
            self._timer.cancel()
        last = self.cycle
        self._timer = self.loop.call_later(SECONDS_OF_SILENCE, self._close_unless_newer_than, last)

    def _close_unless_newer_than(self, last: object) -> None:
        if self.cycle is last:
            self.transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(error)
