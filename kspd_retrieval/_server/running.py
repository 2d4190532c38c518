"""Listening, until a signal asks the server to stop."""

import signal
import socket
from collections.abc import Sequence
from contextlib import closing

import uvicorn

from .._console import say
from .._errors import KSPDError, require_between
from .._index import Store
from .access import Access
from .app import create_app
from .limits import Limits


def _cannot_listen(host: str, port: int, error: Exception) -> KSPDError:
    return KSPDError(f"Cannot listen on {host}, port {port} ({error}). Choose another --host or --port.")


def _link(listener: socket.socket, access: Access) -> str:
    address, port = listener.getsockname()[:2]
    if address in ("0.0.0.0", "::"):
        address = socket.gethostname()
    host = f"[{address}]" if ":" in address else address
    # A browser sends what follows the # to nobody, so no log gets it.
    return f"http://{host}:{port}/" + (f"#token={access.token}" if access.token_is_fresh else "")


def serve(store: Store, host: str, port: int, public_read: bool, allowed_hosts: Sequence[str], limits: Limits) -> None:
    """On SIGTERM or Ctrl-C it takes no new request, finishes those that it has, and returns."""
    require_between("--port", port, 0, 65_535)
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from error
    access = Access.of(host, str(address[0]), public_read, allowed_hosts)
    app = create_app(store, access, limits)
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise _cannot_listen(host, port, error) from error
    # Or a reply's body waits 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    config = uvicorn.Config(app, log_level="warning", access_log=False, server_header=False, lifespan="off", ws="none")
    server = uvicorn.Server(config)
    for number in (signal.SIGINT, signal.SIGTERM):  # Once it has stopped, uvicorn passes the signal on to these.
        signal.signal(number, server.handle_exit)
    with listener, closing(store):
        say(f"Serving {store.name}. Stop with Ctrl-C.")
        print(_link(listener, access), flush=True)
        server.run([listener])
