"""Builds the search page that is served at `/`.

The style and the scripts are inlined, since a browser cannot send the token when it fetches them.
"""

import base64
import functools
import hashlib
from importlib.resources import files

from fastapi.responses import HTMLResponse

_SCRIPTS = tuple(
    f"{name}.js"
    for name in ["api", "elements", "changes", "photos", "viewer", "shelf", "listing", "desk", "adding", "start"]
)


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash_source(text: str) -> str:
    """Return the entry by which a Content-Security-Policy allows this inline script or style."""
    digest = hashlib.sha256(text.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


@functools.cache
def _document() -> tuple[str, str]:
    """Return the HTML and its Content-Security-Policy.

    The policy lets the page run only its own script and style, and connect only to this server.
    """
    style = _read("style.css")
    script = "\n".join(map(_read, _SCRIPTS))
    policy = (
        f"default-src 'none'; script-src {_hash_source(script)}; style-src {_hash_source(style)}; "
        "img-src blob: data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
    html = _read("index.html").replace("/* STYLE */", style).replace("/* SCRIPT */", script)
    return html, policy


def page_response() -> HTMLResponse:
    html, policy = _document()
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


def docs_response() -> HTMLResponse:
    return HTMLResponse(_read("docs.html"))
