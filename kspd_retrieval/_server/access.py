"""Decides who may search the index, who may read it, and who may change it."""

import hmac
import ipaddress
import os
import secrets
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Self
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._console import ORIGIN, setting
from .._errors import KSPDError
from .._index import MADE
from .refusals import refusal

HEALTH, STATIC = "/healthz", "/static/"
TOKEN_HEADER = "X-KSPD-Token"  # A proxy's own login takes the header Authorization.
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_SHELLS = ("/", "/docs")  # A browser cannot send the token for these. They are the same for every index.
_SEARCHES = ("/v1/query", "/v1/search", "/v1/explain", "/v1/preview")  # They use POST, but change nothing.
# These change nothing either, but show who did what, what customers asked, and the original files.
_PRIVATE = ("/v1/history", "/v1/queries", "/v1/export", "/v1/job")
_SECURITY_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


class Right(IntEnum):
    """Each includes those before it."""

    none = 0
    search = 1
    read = 2
    change = 3

    @classmethod
    def needed_for(cls, method: str, path: str) -> "Right":
        if method not in _SAFE_METHODS:
            return cls.search if method == "POST" and path in _SEARCHES else cls.change
        if path in (HEALTH, *_SHELLS) or path.startswith(STATIC):
            return cls.none
        if path == "/v1/session" or path.startswith("/v1/images/"):  # An answer is shown with its thumbnails.
            return cls.search
        return cls.change if path.startswith(_PRIVATE) else cls.read


def _without_port(host: str) -> str:
    is_ipv6 = host.startswith("[")
    name = host[1:].partition("]")[0] if is_ipv6 else host.partition(":")[0]
    return name.lower().removesuffix(".")


def _token_in(variable: str) -> str | None:
    token = os.environ.get(variable, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise KSPDError(
            f"{variable} is sent in an HTTP header, so it may contain only printable ASCII. Choose another."
        )
    return token or None


@dataclass(frozen=True)
class Access:
    """The access rules of one server. Loopback earns no trust, since a proxy looks like it.

    Attributes:
        token: The secret that allows everything. If it is None, nobody may change the index.
        search_token: The secret that allows only searching.
        token_is_fresh: Whether the token was generated at startup, and so must be shown.
        hosts: The host names under which reading is open, if it is.
    """

    token: str | None
    search_token: str | None
    token_is_fresh: bool
    on_loopback: bool
    reading_is_open: bool
    hosts: frozenset[str]

    @classmethod
    def of(cls, host: str, address: str, public_read: bool, allowed_hosts: Iterable[str]) -> Self:
        """Return the rules for a server, with its tokens from the environment.

        Args:
            host: The --host, as the user gave it.
            address: The IP address that `host` resolves to.
        """
        token, search_token = _token_in("KSPD_TOKEN"), _token_in("KSPD_SEARCH_TOKEN")
        on_loopback = ipaddress.ip_address(address).is_loopback
        if token and token == search_token:
            raise KSPDError(
                "KSPD_SEARCH_TOKEN is the same as KSPD_TOKEN, so it could change the index. Choose another."
            )
        if not (token or search_token or on_loopback or public_read):
            raise KSPDError(
                f"Other machines can reach {host}, so the server needs a token. "
                "Set KSPD_TOKEN to a long secret. "
                "Or give --public-read, which lets anyone search and see the images."
            )
        token_is_fresh = on_loopback and not token
        if token_is_fresh:
            token = secrets.token_urlsafe(24)
        names = ["localhost", host, *allowed_hosts, *([] if on_loopback else [socket.gethostname()])]
        return cls(token, search_token, token_is_fresh, on_loopback, public_read, frozenset(map(_without_port, names)))

    def knows_host(self, header: str) -> bool:
        """Return whether a request's Host header names this server.

        This prevents DNS rebinding: another site can point its own name at our address, and a
        browser would then let that site's page read our answers. It would have no token.
        """
        name = _without_port(header)
        if name in self.hosts:
            return True
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return False
        return address.is_loopback or not self.on_loopback

    def right_of(self, headers: Headers) -> Right:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = [headers.get(TOKEN_HEADER, ""), bearer if scheme.lower() == "bearer" else ""]

        def has(token: str | None) -> bool:
            return token is not None and any(
                hmac.compare_digest(each.strip().encode(), token.encode()) for each in given
            )

        if has(self.token):
            return Right.change
        if self.reading_is_open and self.knows_host(headers.get("host", "")):
            return Right.read
        return Right.search if has(self.search_token) else Right.none

    def refusal_of(self, method: str, path: str, headers: Headers) -> Response | None:
        """Return the response that refuses a request, or None if the request is allowed."""
        if method not in _SAFE_METHODS and _comes_from_another_site(headers):
            return refusal(403, "Another site's page may not use this server. Call it from your own backend.")
        right, needed = self.right_of(headers), Right.needed_for(method, path)
        if right >= needed:
            return None
        if self.reading_is_open and right == Right.none:
            return refusal(403, "This server does not accept that host name. Start it with --allow-host NAME.")
        if right == Right.search:
            return refusal(403, "This token can only search.")
        if self.token is None and right == Right.read:
            return refusal(403, "This server is read-only. To allow changes, start it with KSPD_TOKEN set.")
        message = (
            f"This request needs the server's token. Send `Authorization: Bearer TOKEN`, or `{TOKEN_HEADER}: TOKEN`."
        )
        return refusal(401, message, {"WWW-Authenticate": "Bearer"})


def _comes_from_another_site(headers: Headers) -> bool:
    """Judge by the headers that a browser adds to a request, which a page cannot forge.

    Over plain HTTP it adds only Origin, and a proxy may have rewritten the Host that this should equal. So our own page
    sends X-Requested-With. Another site could add that only after a preflight, which is never granted.
    """
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    if "origin" not in headers or "x-requested-with" in headers:
        return False
    _, _, origin_host = headers["origin"].partition("://")
    return origin_host != headers.get("host")


class Guard:
    """Middleware that applies the access rules before any of a request's body is read.

    It also tells the history who is acting, and tells the client which change its request has made.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        made, headers = dict[str, str](), Headers(scope=scope)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
                for id, description in made.items():
                    message["headers"].append((b"x-kspd-change", f"{id} {quote(description[:200], '')}".encode()))
            await send(message)

        scope["right"] = self._access.right_of(headers)
        app = self._access.refusal_of(scope["method"], scope["path"], headers) or self._app
        with setting(ORIGIN, f"HTTP from {(scope.get('client') or ['a socket'])[0]}"), setting(MADE, made):
            return await app(scope, receive, send_with_headers)
