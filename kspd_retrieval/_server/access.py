"""Who may read and who may write."""

import hmac
import ipaddress
import os
import secrets
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._errors import KSPDError
from .page import page_response
from .refusals import refusal

HEALTH = "/healthz"
_READING_POSTS = ("/v1/query", "/v1/explain")
_ASK_FOR_TOKEN = {"WWW-Authenticate": "Bearer"}
_ALWAYS_SENT = [
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


def _without_port(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")


@dataclass(frozen=True)
class Access:
    """The rules of one server.

    Attributes:
        token: None if nobody may write.
        token_is_fresh: Whether it was made for this run, and so must be shown to the user.
        hosts: The names by which it may be reached, if reading needs no token.
    """

    token: str | None
    token_is_fresh: bool
    on_loopback: bool
    reading_is_open: bool
    hosts: frozenset[str]

    @classmethod
    def of(cls, host: str, address: str, public_read: bool, allowed_hosts: Iterable[str]) -> Self:
        """`host` is as the user gave it, and `address` is the IP address that it stands for."""
        token, on_loopback = os.environ.get("KSPD_TOKEN", "").strip(), ipaddress.ip_address(address).is_loopback
        if not (token.isascii() and token.isprintable()):
            raise KSPDError("KSPD_TOKEN goes in an HTTP header, so it may hold only printable ASCII. Choose another.")
        if not (token or on_loopback or public_read):
            raise KSPDError(
                f"Other machines can reach {host}, so the server needs a token. Set KSPD_TOKEN to a long secret. "
                "Or give --public-read, with which anyone may search and see the images."
            )
        is_fresh = on_loopback and not token
        names = ["localhost", host, *allowed_hosts, *([] if on_loopback else [socket.gethostname()])]
        token = secrets.token_urlsafe(24) if is_fresh else token
        hosts = frozenset(map(_without_port, names))
        return cls(token or None, is_fresh, on_loopback, on_loopback or public_read, hosts)

    def knows_host(self, header: str) -> bool:
        """Another site can point its own name at our address, and its page would then count as ours."""
        name = _without_port(header)
        try:
            return ipaddress.ip_address(name).is_loopback or not self.on_loopback or name in self.hosts
        except ValueError:
            return name in self.hosts

    def accepts(self, authorization: str) -> bool:
        scheme, _, given = authorization.partition(" ")
        if self.token is None or scheme.lower() != "bearer":
            return False
        return hmac.compare_digest(given.strip().encode(), self.token.encode())

    def refusal_of(self, method: str, path: str, headers: Headers) -> Response | None:
        if self.reading_is_open and not self.knows_host(headers.get("host", "")):
            return refusal(403, "This server does not go by that name. Start it with --allow-host NAME.")
        is_safe = method in ("GET", "HEAD", "OPTIONS")
        if not is_safe and _comes_from_another_site(headers):
            return refusal(403, "Another site's page may not use this server. Call it from your own backend.")
        reads = is_safe or (method == "POST" and path in _READING_POSTS)
        if reads and (self.reading_is_open or path == HEALTH):
            return None
        if self.token is None:
            return refusal(403, "This server is read-only. To allow changes, start it with KSPD_TOKEN set.")
        if self.accepts(headers.get("authorization", "")):
            return None
        if (method, path) == ("GET", "/"):  # A browser cannot send the token yet. The page has no data, and asks.
            return page_response(401, _ASK_FOR_TOKEN)
        return refusal(401, "This needs the server's token. Send it as: Authorization: Bearer TOKEN", _ASK_FOR_TOKEN)


def _comes_from_another_site(headers: Headers) -> bool:
    """Only a browser sends these headers, and a page cannot forge them."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


class Guard:
    """Applies the rules before any of a request's body is read."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_ALWAYS_SENT]
            await send(message)

        refused = self._access.refusal_of(scope["method"], scope["path"], Headers(scope=scope))
        await (refused or self._app)(scope, receive, send_with_headers)
