"""Makes the calls to one Milvus collection.

It splits large calls to stay within Milvus's limits, turns failures into clear errors, and connects
again after a failure.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import grpc
import numpy as np
from pymilvus import MilvusClient, MilvusException
from pymilvus.client.types import LoadState

from ..._errors import KSPDError
from .layout import FACTS, IMAGES, ITEM_FIELDS, Record, is_among, schema

MAX_K = 16_384  # Milvus returns no more hits than this for a query.

# Milvus accepts messages of up to 64 MB. A record's texts take at most 0.1 MB, so these limits on
# records, on the values of their vectors, and on search hits keep a message within that.
_RECORDS_AT_ONCE = 500
_VALUES_AT_ONCE = 2**20
_HITS_AT_ONCE = 2048

_ADDRESS = re.compile(
    r"milvus://(?P<host>\[[0-9a-f:]+\]|[\w.-]+)(?::(?P<port>\d{1,5}))?"
    r"/(?P<name>[a-z_][a-z0-9_]{0,254})/?",
    re.IGNORECASE | re.ASCII,
)
_DEFAULT_PORT = 19530

_SECONDS_TO_CONNECT = 3
_SECONDS_TO_ANSWER = 15
_SECONDS_TO_LOAD = 600
_SECONDS_BETWEEN_TRIES = 1

# With this level, a read sees every write that Milvus has acknowledged to any process.
_CONSISTENCY = "Strong"
# By default gRPC channels share their sockets. A new channel would then inherit a failed channel's
# long wait before its next attempt.
_OWN_CHANNEL = {"grpc.use_local_subchannel_pool": 1}

# pymilvus would log a traceback for each error that it raises.
logging.getLogger("pymilvus").setLevel(logging.CRITICAL)


class _Failure(NamedTuple):
    """A failed attempt to connect. `time` is from `time.monotonic`."""

    time: float
    message: str


class Collection:
    """A client for the collection at `milvus://HOST:PORT/NAME`, which connects on first use.

    Any thread may use it. In its methods, `condition` is a filter expression of Milvus, and
    `fields` names the fields to return besides the row. If they include the vector, give its size
    as `dim`, which sets how many records fit in one message.
    """

    def __init__(self, address: str) -> None:
        if "@" in address:  # The message must not repeat the address, which contains a password.
            raise KSPDError("A Milvus address takes no user or password. Put USER:PASSWORD in MILVUS_TOKEN.")
        parsed = _ADDRESS.fullmatch(address)
        if not parsed:
            raise KSPDError(
                f"{address} is not of the form milvus://HOST:PORT/NAME. "
                "NAME has letters, digits and underscores, and does not begin with a digit."
            )
        self.server = f"{parsed['host']}:{parsed['port'] or _DEFAULT_PORT}"
        self.name = parsed["name"]
        self.address = f"milvus://{self.server}/{self.name}"
        self._lock = threading.Lock()
        self._client: MilvusClient | None = None
        self._failure: _Failure | None = None
        self._is_loaded = False

    def close(self) -> None:
        with self._lock:
            client = self._client
            self._client = None
            self._is_loaded = False
        if client is not None:
            client.close()

    def _connected(self) -> MilvusClient:
        with self._lock:
            if self._client is not None:
                return self._client
            # Threads that waited during a failed attempt share its error, and do not try again.
            if self._failure and time.monotonic() < self._failure.time + _SECONDS_BETWEEN_TRIES:
                raise KSPDError(self._failure.message)
            try:
                self._client = _connect(self.server)
            except (MilvusException, grpc.RpcError) as error:
                message = (
                    f"Cannot connect to Milvus at {self.server}. "
                    "Check that it runs there, and check MILVUS_TOKEN and MILVUS_TLS."
                )
                self._failure = _Failure(time.monotonic(), message)
                raise KSPDError(message) from error
            return self._client

    @contextmanager
    def _calling(self, loaded: bool = True) -> Iterator[MilvusClient]:
        """Yield a connected client. If a call fails, close it, so that the next call reconnects.

        Args:
            loaded: Whether the collection must exist and be loaded, which reading it needs.
        """
        client = self._connected()
        try:
            if loaded and not self._is_loaded:
                self._check_and_load(client)
                self._is_loaded = True
            yield client
        except (MilvusException, grpc.RpcError) as error:
            if client is self._client:  # Another thread may have connected again already.
                self.close()
            cause = error.message if isinstance(error, MilvusException) else error.details()
            raise KSPDError(f"Milvus failed on {self.address} ({cause}). Check the server, and try again.") from error

    def _check_and_load(self, client: MilvusClient) -> None:
        """Check that the collection is an index, and load it. A restart of Milvus may unload it."""
        if not client.has_collection(self.name, timeout=_SECONDS_TO_ANSWER):
            raise KSPDError(f"{self.address} does not exist. Make it with `kspd index build` or `kspd index copy`.")
        description = client.describe_collection(self.name, _SECONDS_TO_ANSWER)
        fields = {field["name"] for field in description["fields"]}
        if not fields.issuperset(["row", "vector", "tags", *ITEM_FIELDS]):
            raise KSPDError(f"{self.address} is a collection that kspd did not make. Choose another name.")
        if not client.list_indexes(self.name, timeout=_SECONDS_TO_ANSWER):
            raise KSPDError(f"{self.address} has no vector index. Create one in Milvus, or drop the collection there.")
        state = client.get_load_state(self.name, timeout=_SECONDS_TO_ANSWER)["state"]
        if state != LoadState.Loaded:
            client.load_collection(self.name, timeout=_SECONDS_TO_LOAD)

    def exists(self) -> bool:
        with self._calling(loaded=False) as client:
            return client.has_collection(self.name, timeout=_SECONDS_TO_ANSWER)

    def create(self, dim: int, index: dict[str, Any]) -> None:
        """Create the collection. `index` has the type and the parameters of its vector index."""
        with self._calling(loaded=False) as client:
            client.create_collection(
                self.name, schema=schema(dim), consistency_level=_CONSISTENCY, timeout=_SECONDS_TO_LOAD
            )
            for partition in (IMAGES, FACTS):
                client.create_partition(self.name, partition, timeout=_SECONDS_TO_LOAD)
            indexes = client.prepare_index_params()
            indexes.add_index("vector", metric_type="IP", **index)
            client.create_index(self.name, indexes, timeout=_SECONDS_TO_LOAD)

    def drop(self) -> None:
        with self._calling(loaded=False) as client:
            client.drop_collection(self.name, timeout=_SECONDS_TO_LOAD)
        self._is_loaded = False

    def count(self, partition: str, condition: str) -> int:
        with self._calling() as client:
            found = client.query(self.name, condition, ["count(*)"], **_read_options(partition))
            return found[0]["count(*)"]

    def get(self, partition: str, rows: Iterable[int], fields: list[str], dim: int = 1) -> list[Record]:
        """Return the records of these rows. Rows that do not exist are left out."""
        options = _read_options(partition)
        found = []
        for batch in _batches(sorted(set(rows)), dim):
            with self._calling() as client:
                found += list(client.query(self.name, is_among(batch), fields, **options))
        return found

    def query(
        self, partition: str, condition: str, fields: list[str], dim: int = 1, limit: int | None = None
    ) -> list[Record]:
        """Return the records that meet the condition, sorted by row: all, or the first `limit`."""
        # An iterator costs three more calls, so it is used only if one call cannot return them all.
        page_size = _records_at_once(dim)
        found = self.some(partition, condition, fields, page_size)
        if len(found) < page_size:
            return sorted(found, key=lambda record: record["row"])[:limit]

        if limit:
            page_size = min(page_size, limit)
        total = limit or -1  # To pymilvus, -1 means no limit.
        options = _read_options(partition)
        found = []
        with self._calling() as client:
            pages = client.query_iterator(self.name, page_size, total, condition, fields, **options)
            while page := pages.next():
                found += page
            pages.close()
        return found

    def some(self, partition: str, condition: str, fields: list[str], limit: int) -> list[Record]:
        """Return up to `limit` records that meet the condition, in one call. Milvus picks which."""
        options = _read_options(partition)
        with self._calling() as client:
            return list(client.query(self.name, condition, fields, limit=limit, **options))

    def search(self, queries: np.ndarray, condition: str, k: int, parameters: dict[str, int]) -> list[list[Any]]:
        """Return each query's `k` nearest images as pymilvus hits, best first.

        Args:
            queries: Unit vectors, (queries, dim).
            parameters: The search parameters of the vector index, such as `ef`.
        """
        options = {
            "anns_field": "vector",
            "search_params": {"metric_type": "IP", "params": parameters},
            **_read_options(IMAGES),
        }
        batch_size = max(1, min(_HITS_AT_ONCE // k, _records_at_once(queries.shape[1])))
        found: list[list[Any]] = []
        for start in range(0, len(queries), batch_size):
            with self._calling() as client:
                batch = list(queries[start : start + batch_size])
                hits = client.search(self.name, batch, condition, k, ITEM_FIELDS, **options)
                found += map(list, hits)
        return found

    def upsert(self, partition: str, records: Sequence[Record]) -> None:
        """Store the records. Each replaces any record that has its row."""
        if not records:
            return
        for batch in _batches(records, dim=len(records[0]["vector"])):
            with self._calling() as client:
                client.upsert(self.name, list(batch), _SECONDS_TO_ANSWER, partition)

    def delete(self, partition: str, rows: Iterable[int]) -> None:
        options = {"partition_name": partition, "timeout": _SECONDS_TO_ANSWER}
        for batch in _batches(sorted(rows), dim=1):
            with self._calling() as client:
                client.delete(self.name, filter=is_among(batch), **options)


def _connect(server: str) -> MilvusClient:
    """Connect to HOST:PORT, with the credentials and the database that the environment names."""
    tls = os.environ.get("MILVUS_TLS") or "0"
    if tls not in ("0", "1"):
        raise KSPDError(f"MILVUS_TLS is {tls!r}. Set it to 1 for TLS, or to 0.")
    scheme = "https" if tls == "1" else "http"
    return MilvusClient(
        f"{scheme}://{server}",
        token=os.environ.get("MILVUS_TOKEN", ""),
        db_name=os.environ.get("MILVUS_DATABASE", ""),
        timeout=_SECONDS_TO_CONNECT,
        dedicated=True,
        grpc_options=_OWN_CHANNEL,
    )


def _read_options(partition: str) -> dict[str, Any]:
    return {
        "partition_names": [partition],
        "consistency_level": _CONSISTENCY,
        "timeout": _SECONDS_TO_ANSWER,
    }


def _records_at_once(dim: int) -> int:
    return min(_RECORDS_AT_ONCE, _VALUES_AT_ONCE // dim)


def _batches(values: Sequence[Any], dim: int) -> Iterator[Sequence[Any]]:
    size = _records_at_once(dim)
    return (values[start : start + size] for start in range(0, len(values), size))
