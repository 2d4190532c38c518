"""The command `kspd serve`."""

from .._errors import KSPDError
from .shared import Device, Folder, IndexModel


def serve(
    folder: Folder,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    model: IndexModel = None,
    device: Device = None,
    public_read: bool = False,
    allow_host: list[str] | None = None,
    max_megabytes: float = 32,
    max_megapixels: float = 64,
    max_queue: int = 64,
) -> None:
    """Answer over HTTP, and offer a page to search and teach with. Writing needs the token in KSPD_TOKEN.

    Example: `kspd serve indexes/photos`

    Args:
        host: The address to listen on. On any but this machine's own, reading needs the token too.
        port: With 0, the system chooses one.
        public_read: Let anyone who can reach that address search and see the images, with no token.
        allow_host: A name by which readers with no token reach the server. It may be repeated.
        max_megabytes: The largest upload.
        max_megapixels: The largest image.
        max_queue: How many requests may be in progress. Any more are told to come back.
    """
    try:
        from .. import _server
    except ModuleNotFoundError as error:
        raise KSPDError(f"The server needs {error.name}. Install it with: pip install '.[serve]'") from error
    from .._index import open_store

    limits = _server.Limits(max_megabytes, max_megapixels, max_queue)
    _server.serve(open_store(folder, device, model), host, port, public_read, allow_host or [], limits)
