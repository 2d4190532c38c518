"""Decides who may read the index and who may change it."""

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

from .._console import ORIGIN, setting
from .._errors import KSPDError
from .page import page_response
from .refusals import refusal

HEALTH = "/healthz"
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
# These routes use POST to receive a photograph, but change nothing.
_READING_POSTS = ("/v1/query", "/v1/search", "/v1/explain")
# These change nothing, but show who did what, what customers asked, and the original files.
_PRIVATE = ("/v1/history", "/v1/queries", "/v1/export", "/v1/job")
_ASK_FOR_TOKEN = {"WWW-Authenticate": "Bearer"}
_SECURITY_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


def _without_port(host: str) -> str:
    is_ipv6 = host.startswith("[")
    name = host[1:].partition("]")[0] if is_ipv6 else host.partition(":")[0]
    return name.lower().removesuffix(".")


@dataclass(frozen=True)
class Access:
    """The access rules of one server.

    Attributes:
        token: The secret that a request must send. If it is None, nobody may change the index.
        token_is_fresh: Whether the token was generated at startup, and so must be shown.
        on_loopback: Whether only this machine can connect.
        reading_is_open: Whether searching and browsing need no token.
        hosts: The host names that requests may use, if reading is open.
    """

    token: str | None
    token_is_fresh: bool
    on_loopback: bool
    reading_is_open: bool
    hosts: frozenset[str]

    @classmethod
    def of(cls, host: str, address: str, public_read: bool, allowed_hosts: Iterable[str]) -> Self:
        """Return the rules for a server, with its token from KSPD_TOKEN.

        Args:
            host: The --host, as the user gave it.
            address: The IP address that `host` resolves to.
        """
        token = os.environ.get("KSPD_TOKEN", "").strip()
        on_loopback = ipaddress.ip_address(address).is_loopback
        if not (token.isascii() and token.isprintable()):
            raise KSPDError(
                "KSPD_TOKEN is sent in an HTTP header, so it may contain only printable ASCII. Choose another token."
            )
        if not (token or on_loopback or public_read):
            raise KSPDError(
                f"Other machines can reach {host}, so the server needs a token. "
                "Set KSPD_TOKEN to a long secret. "
                "Or give --public-read, which lets anyone search and see the images."
            )
        token_is_fresh = on_loopback and not token
        if token_is_fresh:
            token = secrets.token_urlsafe(24)
        names = ["localhost", host, *allowed_hosts]
        if not on_loopback:
            names.append(socket.gethostname())
        return cls(
            token=token or None,
            token_is_fresh=token_is_fresh,
            on_loopback=on_loopback,
            reading_is_open=on_loopback or public_read,
            hosts=frozenset(map(_without_port, names)),
        )

    def knows_host(self, header: str) -> bool:
        """Return whether a request's Host header names this server.

        This prevents DNS rebinding: another site can point its own name at our address, and a
        browser would then let that site's page read our answers.
        """
        name = _without_port(header)
        if name in self.hosts:
            return True
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return False
        return address.is_loopback or not self.on_loopback

    def accepts(self, authorization: str) -> bool:
        """Return whether an Authorization header contains the token."""
        scheme, _, given = authorization.partition(" ")
        if self.token is None or scheme.lower() != "bearer":
            return False
        return hmac.compare_digest(given.strip().encode(), self.token.encode())

    def refusal_of(self, method: str, path: str, headers: Headers) -> Response | None:
        """Return the response that refuses a request, or None if the request is allowed."""
        if self.reading_is_open and not self.knows_host(headers.get("host", "")):
            message = "This server does not accept that host name. Start it with --allow-host NAME."
            return refusal(403, message)
        is_safe = method in _SAFE_METHODS
        if not is_safe and _comes_from_another_site(headers):
            message = "Another site's page may not use this server. Call it from your own backend."
            return refusal(403, message)
        reads = (is_safe and not path.startswith(_PRIVATE)) or (method == "POST" and path in _READING_POSTS)
        if reads and (self.reading_is_open or path == HEALTH):
            return None
        if self.token is None:
            message = "This server is read-only. To allow changes, start it with KSPD_TOKEN set."
            return refusal(403, message)
        if self.accepts(headers.get("authorization", "")):
            return None
        if method == "GET" and path == "/":
            # A browser cannot send the token yet. The page contains no data, and asks for it.
            return page_response(401, _ASK_FOR_TOKEN)
        message = "This request needs the server's token. Send it as: Authorization: Bearer TOKEN"
        return refusal(401, message, _ASK_FOR_TOKEN)


def _comes_from_another_site(headers: Headers) -> bool:
    """Judge by the headers that a browser adds to a request, which a page cannot forge."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    if "origin" not in headers:
        return False
    _, _, origin_host = headers["origin"].partition("://")
    return origin_host != headers.get("host")


class Guard:
    """Middleware that applies the access rules before any of a request's body is read."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        refused = self._access.refusal_of(scope["method"], scope["path"], Headers(scope=scope))
        if refused is None:
            with setting(ORIGIN, f"HTTP from {(scope.get('client') or ['a socket'])[0]}"):
                await self._app(scope, receive, send_with_headers)
        else:
            await refused(scope, receive, send_with_headers)
