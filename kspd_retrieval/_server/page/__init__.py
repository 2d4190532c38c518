"""The page at `/`. It is sent as one document, since a browser cannot add a token when it fetches a script."""

import base64
import functools
import hashlib
from collections.abc import Mapping
from importlib.resources import files

from fastapi.responses import HTMLResponse

_SCRIPTS = ("api.js", "elements.js", "teach.js", "box.js", "search.js", "classes.js", "start.js")


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _allowed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


@functools.cache
def _document() -> tuple[str, str]:
    """The HTML, and the policy under which it may run its own script and style, and talk only to this server."""
    style, script = _read("style.css"), "\n".join(map(_read, _SCRIPTS))
    policy = (
        f"default-src 'none'; script-src {_allowed(script)}; style-src {_allowed(style)}; img-src blob: data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return _read("index.html").replace("/* STYLE */", style).replace("/* SCRIPT */", script), policy


def page_response(status: int = 200, headers: Mapping[str, str] | None = None) -> HTMLResponse:
    html, policy = _document()
    return HTMLResponse(html, status, {"Content-Security-Policy": policy, **(headers or {})})
