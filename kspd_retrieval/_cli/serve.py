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
    keep_queries: float | None = None,
) -> None:
    """Serve an index over HTTP, with a search page and a JSON API.

    Every request needs a token. Set one in KSPD_TOKEN, or use the link that the server prints. KSPD_SEARCH_TOKEN
    sets another, which can only search.

    Example: `kspd serve indexes/photos`

    Args:
        host: The address to listen on. If other machines can reach it, set a token or --public-read.
        port: The port to listen on. With 0, the system chooses one.
        public_read: Let anyone who can reach the server search and see the images, with no token.
        allow_host: With --public-read, another name of this server, such as a proxy's. Can be repeated.
        max_megabytes: The size of the largest upload.
        max_megapixels: The size of the largest image.
        max_queue: How many requests may be in progress at once. Further ones get the status 503.
        keep_queries: Keep each query's picture for this many days, for review. The oldest go first past 1 GB.
    """
    try:
        from .. import _server
    except ModuleNotFoundError as error:
        raise KSPDError(
            f"The server needs {error.name}. Install it with: pip install 'kspd-retrieval[serve]'"
        ) from error
    from .._index import BrowsableIndex

    limits = _server.Limits(max_megabytes, max_megapixels, max_queue)
    index = BrowsableIndex(folder, device, model=model)
    _server.serve(index, host, port, public_read, allow_host or [], limits, keep_queries)
