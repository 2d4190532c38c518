"""Opens the socket, and runs the server until a signal asks it to stop."""

import signal
import socket
from collections.abc import Sequence

import uvicorn

from .._console import say
from .._errors import KSPDError, require_between
from .._index import BrowsableIndex
from .access import Access
from .app import create_app
from .kept import KeptQueries
from .limits import Impatient, Limits


def _cannot_listen(host: str, port: int, error: Exception) -> KSPDError:
    remedy = "Choose another --host or --port."
    return KSPDError(f"Cannot listen on {host}, port {port} ({error}). {remedy}")


def _link(listener: socket.socket, access: Access) -> str:
    """Return the URL of the page, with the token in it if that was generated at startup."""
    address, port = listener.getsockname()[:2]
    if address in ("0.0.0.0", "::"):
        address = socket.gethostname()
    host = f"[{address}]" if ":" in address else address
    link = f"http://{host}:{port}/"
    if access.token_is_fresh:
        # A browser never sends the part after the #, so the token reaches no server's log.
        link += f"#token={access.token}"
    return link


def serve(
    index: BrowsableIndex,
    host: str,
    port: int,
    public_read: bool,
    allowed_hosts: Sequence[str],
    limits: Limits,
    days: float | None,
) -> None:
    """Serve an index, and print the link to its page.

    On SIGTERM or Ctrl-C it stops taking requests, finishes those in progress, and returns.
    """
    require_between("--port", port, 0, 65_535)
    if days is not None:
        require_between("--keep-queries", days, 0, 3650)
    len(index)  # No file is made beside what is not an index.
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from error
    access = Access.of(host, str(address[0]), public_read, allowed_hosts)
    app = create_app(index, access, limits, KeptQueries.of(index, days))
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise _cannot_listen(host, port, error) from error
    # Without this, a response's body waits 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        server_header=False,
        lifespan="off",
        ws="none",
        http=Impatient,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has stopped. With these handlers, we exit normally.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    with listener, index:
        say(f"Serving {index.name}. Stop with Ctrl-C.")
        print(_link(listener, access), flush=True)
        server.run([listener])
