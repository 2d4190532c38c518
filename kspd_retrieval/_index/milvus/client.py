"""Makes the calls to one Milvus collection: in messages that fit, with clear errors, and again after a failure."""

import logging
import math
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from typing import Any

import grpc
import numpy as np
from pymilvus import MilvusClient, MilvusException
from pymilvus.client.types import LoadState

from ..._errors import KSPDError
from ..store import batches
from .schema import RECORD_FIELDS, Entity, Hit, schema

MAX_K = 16_384  # Milvus returns no more hits than this for a query.
# Milvus accepts messages of up to 64 MB. These limits on entities and on the values of their vectors keep within it.
_ENTITIES_AT_ONCE = 3000
_PICTURES_AT_ONCE = 256
_VALUES_AT_ONCE = 2**21
_ADDRESS = re.compile(
    r"milvus://(?P<host>\[[0-9a-f:]+\]|[\w.-]+)(?::(?P<port>\d{1,5}))?/(?P<name>[a-z_][a-z0-9_]{0,254})/?",
    re.IGNORECASE | re.ASCII,
)
_SECONDS_TO_CONNECT = 3
_SECONDS_BETWEEN_TRIES = 1
_SECONDS_TO_ANSWER = 15
_SECONDS_TO_LOAD = 600
# Whoever releases a collection needs it to stay released for long enough to drop its vector index.
SECONDS_BEFORE_RELOADING = 60
SECONDS_FOR_A_REBUILD_TO_LOAD = 5  # Milvus Lite also releases what a rebuild renames, until that loads it.
_NOT_FOUND, _NOT_LOADED = 100, 101  # Milvus's error codes.
# By default gRPC channels share their sockets. A new channel would then inherit a failed channel's long wait.
_OWN_CHANNEL = {"grpc.use_local_subchannel_pool": 1}

logging.getLogger("pymilvus").setLevel(logging.CRITICAL)  # It would log a traceback for each error that it raises.


class MissingError(KSPDError):
    """No collection has the name, at least for the moment."""

    def __init__(self, message: str, address: str) -> None:
        super().__init__(message)
        self.address = address


class ReleasedError(KSPDError):
    """The collection is not loaded, at least for the moment."""


class Client:
    """A client for the collection at `milvus://HOST:PORT/NAME`, which connects on first use. Any thread may use it.

    A read with strong consistency waits for Milvus's next tick, which comes every 200 ms. So only a thread's first
    read after its own write is strong. When that returns, the query nodes have the write, and every reader sees it.
    """

    def __init__(self, address: str) -> None:
        if "@" in address:  # The message must not repeat the address, which contains a password.
            raise KSPDError("A Milvus address takes no user or password. Put USER:PASSWORD in MILVUS_TOKEN.")
        if not (parsed := _ADDRESS.fullmatch(address)):
            raise KSPDError(
                f"{address} is not of the form milvus://HOST:PORT/NAME. "
                "NAME has letters, digits and underscores, and does not begin with a digit."
            )
        self.server, self.name = f"{parsed['host']}:{parsed['port'] or 19530}", parsed["name"]
        self.address = f"milvus://{self.server}/{self.name}"
        self._lock, self._write_lock, self._thread = threading.Lock(), threading.Lock(), threading.local()
        self._client: MilvusClient | None = None
        self._failed_at = -math.inf
        self._load_at: float | None = -math.inf  # When to load the collection, or None if it is loaded.

    def close(self) -> None:
        with self._lock:
            client, self._client, self._load_at = self._client, None, -math.inf
        if client is not None:
            client.close()

    def _connected(self) -> MilvusClient:
        with self._lock:
            # Threads that waited during a failed attempt share its error, and do not try again.
            if self._client is None and time.monotonic() > self._failed_at + _SECONDS_BETWEEN_TRIES:
                try:
                    self._client = _connect(self.server)
                except (MilvusException, grpc.RpcError):
                    self._failed_at = time.monotonic()
            if self._client is None:
                raise KSPDError(
                    f"Cannot connect to Milvus at {self.server}. "
                    "Check that it runs there, and check MILVUS_TOKEN and MILVUS_TLS."
                )
            return self._client

    @contextmanager
    def _calling(self, loaded: bool = True) -> Iterator[MilvusClient]:
        client = self._connected()
        try:
            if loaded and self._load_at is not None:
                self._load(client, self._load_at)
            yield client
        except (MilvusException, grpc.RpcError) as error:
            code = getattr(error, "code", None)
            if code == _NOT_LOADED:
                self._load_at = self._load_at or time.monotonic() + SECONDS_BEFORE_RELOADING
            elif code == _NOT_FOUND:  # The connection is sound, and other threads are using it.
                self._load_at = -math.inf
            elif client is self._client:  # Another thread may have connected again already.
                self.close()
            cause = error.message if isinstance(error, MilvusException) else error.details()
            message = f"Milvus failed on {self.address} ({cause}). Check the server, and try again."
            if code == _NOT_FOUND:
                raise MissingError(message, self.address) from error
            raise (ReleasedError if code == _NOT_LOADED else KSPDError)(message) from error

    def _load(self, client: MilvusClient, when: float) -> None:
        """Check that the collection is an index, and load it. A restart of Milvus may unload it."""
        if not client.has_collection(self.name, timeout=_SECONDS_TO_ANSWER):
            message = f"{self.address} does not exist. Make it with `kspd index build` or `kspd index copy`."
            raise MissingError(message, self.address)
        fields = {field["name"] for field in client.describe_collection(self.name, _SECONDS_TO_ANSWER)["fields"]}
        if not fields.issuperset(["row", "vector", "tags", *RECORD_FIELDS]):
            raise KSPDError(f"{self.address} is a collection that kspd did not make. Choose another name.")
        released_at = when - SECONDS_BEFORE_RELOADING
        if not self._is_loaded_by(client, released_at + SECONDS_FOR_A_REBUILD_TO_LOAD):
            if not client.list_indexes(self.name, timeout=_SECONDS_TO_ANSWER):
                raise KSPDError(
                    f"{self.address} has no vector index. Create one in Milvus, or drop the collection there."
                )
            if time.monotonic() < when:
                raise KSPDError(f"{self.address} was released in Milvus. Load it there, or try again in a minute.")
            client.load_collection(self.name, timeout=_SECONDS_TO_LOAD)
        self._load_at = None

    def _is_loaded_by(self, client: MilvusClient, deadline: float) -> bool:
        while client.get_load_state(self.name, timeout=_SECONDS_TO_ANSWER)["state"] != LoadState.Loaded:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
        return True

    def collections(self) -> list[str]:
        with self._calling(loaded=False) as client:
            return client.list_collections(timeout=_SECONDS_TO_ANSWER)

    def create(self, dim: int, partitions: Iterable[str], index: dict[str, Any]) -> None:
        """Create the collection. `index` has the type and the parameters of its vector index."""
        with self._calling(loaded=False) as client:
            client.create_collection(self.name, schema=schema(dim), timeout=_SECONDS_TO_LOAD)
            for partition in partitions:
                client.create_partition(self.name, partition, timeout=_SECONDS_TO_LOAD)
            client.create_index(
                self.name, client.prepare_index_params("vector", metric_type="IP", **index), _SECONDS_TO_LOAD
            )
        self._load_at = -math.inf

    def drop(self, name: str) -> None:
        with self._calling(loaded=False) as client:
            client.drop_collection(name, timeout=_SECONDS_TO_LOAD)

    def rename(self, old: str, new: str) -> None:
        with self._calling(loaded=False) as client:
            client.rename_collection(old, new, timeout=_SECONDS_TO_LOAD)
        self._load_at = -math.inf  # Milvus Lite releases what it renames.

    def flush(self) -> None:
        """Seal what was written, so that Milvus builds its vector index."""
        with self._calling() as client:
            client.flush(self.name, timeout=_SECONDS_TO_LOAD)

    def expect_writes(self) -> None:
        """Make this thread's next read wait for every write that Milvus has acknowledged."""
        self._thread.has_written = True

    def read(self, method: str, partitions: Sequence[str], *arguments: object, **options: object) -> list[Any]:
        """Call pymilvus's `query` or `search`. With no `partitions`, it reads them all."""
        level = "Strong" if vars(self._thread).pop("has_written", False) else "Bounded"
        options |= {"partition_names": list(partitions), "consistency_level": level, "timeout": _SECONDS_TO_ANSWER}
        with self._calling() as client:
            return list(getattr(client, method)(self.name, *arguments, **options))

    def write(self, method: str, partition: str, **options: object) -> None:
        """Call pymilvus's `upsert` or `delete`."""
        with self._write_lock, self._calling() as client:  # Milvus Lite takes one write at a time.
            getattr(client, method)(self.name, partition_name=partition, timeout=_SECONDS_TO_ANSWER, **options)
        self.expect_writes()


@dataclass(frozen=True)
class Partition:
    """A partition, or several that are only read. Its entities have rows in `rows`, and vectors of the size `dim`."""

    client: Client
    names: Sequence[str]
    rows: range
    dim: int

    def _fitting(self, fields: Sequence[str]) -> int:
        most = _PICTURES_AT_ONCE if "picture" in fields else _ENTITIES_AT_ONCE if "details" in fields else MAX_K
        return min(most, _VALUES_AT_ONCE // self.dim) if "vector" in fields else most

    def _query(self, condition: str, fields: list[str], start: int, stop: int, **options: int) -> list[Entity]:
        within = f"row >= {start} and row <= {stop - 1}"
        return self.client.read(
            "query", self.names, f"{condition} and {within}" if condition else within, fields, **options
        )

    def count(self, condition: str = "") -> int:
        return self._query(condition, ["count(*)"], self.rows.start, self.rows.stop)[0]["count(*)"]

    def get(self, rows: Iterable[int], fields: list[str]) -> dict[int, Entity]:
        """Return the entities of these rows. Rows that do not exist are left out."""
        found: dict[int, Entity] = {}
        for batch in batches(set(rows), self._fitting(fields)):
            found |= {
                entity["row"]: entity for entity in self.client.read("query", self.names, f"row in {batch}", fields)
            }
        return found

    def scan(self, condition: str, fields: list[str], page: int = MAX_K) -> Iterator[Entity]:
        """Yield the entities that meet a condition, in the order of their rows. It reads about `page` at a time.

        Rows are hashes, so equal ranges of them hold equally many. Milvus's own iterator sorts all that is left for
        every page.
        """
        page, start, stop = min(page, self._fitting(fields)), self.rows.start, self.rows.stop
        if len(found := self._query(condition, fields, start, stop, limit=page)) < page:
            yield from sorted(found, key=itemgetter("row"))
            return
        pages = 1 + self.count(condition) // page
        for bounds in pairwise(start + (stop - start) * i // pages for i in range(pages + 1)):
            yield from sorted(self._query(condition, fields, *bounds), key=itemgetter("row"))

    def search(self, queries: np.ndarray, condition: str, k: int) -> list[list[Hit]]:
        """Return each query's `k` nearest entities with their scores, best first."""
        # Each kind of vector index takes its own one of these, and its default finds too few of the true neighbours.
        parameters = {"metric_type": "IP", "params": {"ef": max(128, k), "nprobe": 64, "refine_k": 4}}
        found = []
        for batch in batches(queries, max(1, min(MAX_K // k, _VALUES_AT_ONCE // self.dim))):
            found += self.client.read(
                "search", self.names, batch, condition, k, RECORD_FIELDS, parameters, anns_field="vector"
            )
        return [[(hit["distance"], hit["entity"]) for hit in hits] for hits in found]

    def upsert(self, entities: Sequence[Entity]) -> None:
        largest_field = "picture" if any(entity["picture"] for entity in entities) else "details"
        for batch in batches(entities, self._fitting(["vector", largest_field])):
            self.client.write("upsert", self.names[0], data=batch)

    def delete(self, rows: Iterable[int]) -> None:
        for batch in batches({row for row in rows if row in self.rows}, MAX_K):
            self.client.write("delete", self.names[0], filter=f"row in {batch}")

    def vectors_in(self, entities: Iterable[Entity]) -> np.ndarray:
        return np.array([entity["vector"] for entity in entities], np.float32).reshape(-1, self.dim)


def _connect(server: str) -> MilvusClient:
    """Connect to HOST:PORT, with the credentials and the database that the environment names."""
    tls = os.environ.get("MILVUS_TLS") or "0"
    if tls not in ("0", "1"):
        raise KSPDError(f"MILVUS_TLS is {tls!r}. Set it to 1 for TLS, or to 0.")
    return MilvusClient(
        f"{'https' if tls == '1' else 'http'}://{server}",
        token=os.environ.get("MILVUS_TOKEN", ""),
        db_name=os.environ.get("MILVUS_DATABASE", ""),
        timeout=_SECONDS_TO_CONNECT,
        dedicated=True,
        grpc_options=_OWN_CHANNEL,
    )
