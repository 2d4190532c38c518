"""Calls to one Milvus collection: within its limits, with clear errors, and with a new connection after a failure."""

import logging
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import grpc
import numpy as np
from pymilvus import MilvusClient, MilvusException
from pymilvus.client.types import LoadState

from ..._errors import KSPDError
from .layout import FACTS, IMAGES, ITEM_FIELDS, Record, is_among, schema

MAX_K = 16_384
# Milvus takes messages of 64 MB. A record's texts take at most 0.1 MB, so these keep one within that.
_RECORDS_AT_ONCE, _VALUES_AT_ONCE, _HITS_AT_ONCE = 500, 2**20, 2048
_ADDRESS = re.compile(r"milvus://(\[[0-9a-f:]+\]|[\w.-]+)(?::(\d{1,5}))?/([a-z_][a-z0-9_]{0,254})/?", re.I | re.A)
_PORT = 19530
_SECONDS_TO_CONNECT, _SECONDS_TO_ANSWER, _SECONDS_TO_LOAD, _SECONDS_BETWEEN_TRIES = 3, 15, 600, 1
# Every reading sees every write that was acknowledged before it, through whichever process.
_CONSISTENCY = "Strong"
# Channels share their sockets by default, and a new one would inherit a failed one's long wait before it tries again.
_OWN_CHANNEL = {"grpc.use_local_subchannel_pool": 1}

logging.getLogger("pymilvus").setLevel(logging.CRITICAL)  # It prints a traceback for each error that it raises.


class Collection:
    """Any thread may use it. It connects when it is first needed."""

    def __init__(self, address: str) -> None:
        if "@" in address:  # The message leaves the address out, since it holds a password.
            raise KSPDError("A Milvus address takes no user or password. Put USER:PASSWORD in MILVUS_TOKEN.")
        if not (parts := _ADDRESS.fullmatch(address)):
            raise KSPDError(
                f"{address} is not of the form milvus://HOST:PORT/NAME. "
                "NAME has letters, digits and underscores, and does not begin with a digit."
            )
        self.server, self.name = f"{parts[1]}:{parts[2] or _PORT}", parts[3]
        self.address = f"milvus://{self.server}/{self.name}"
        self._lock = threading.Lock()
        self._client: MilvusClient | None = None
        self._failure: tuple[float, str] | None = None
        self._is_loaded = False

    def close(self) -> None:
        with self._lock:
            client, self._client, self._is_loaded = self._client, None, False
        if client is not None:
            client.close()

    def _connected(self) -> MilvusClient:
        with self._lock:
            if self._client is not None:
                return self._client
            # The threads that waited for a failed attempt do not each make their own.
            if self._failure and time.monotonic() < self._failure[0] + _SECONDS_BETWEEN_TRIES:
                raise KSPDError(self._failure[1])
            if (tls := os.environ.get("MILVUS_TLS") or "0") not in ("0", "1"):
                raise KSPDError(f"MILVUS_TLS is {tls!r}. Set it to 1 for TLS, or to 0.")
            scheme = "https" if tls == "1" else "http"
            login = {"token": os.environ.get("MILVUS_TOKEN", ""), "db_name": os.environ.get("MILVUS_DATABASE", "")}
            options = {"timeout": _SECONDS_TO_CONNECT, "dedicated": True, "grpc_options": _OWN_CHANNEL}
            try:
                self._client = MilvusClient(f"{scheme}://{self.server}", **login, **options)
            except (MilvusException, grpc.RpcError) as error:
                remedy = "Check that it runs there, and check MILVUS_TOKEN and MILVUS_TLS."
                self._failure = time.monotonic(), f"Cannot connect to Milvus at {self.server}. {remedy}"
                raise KSPDError(self._failure[1]) from error
            return self._client

    @contextmanager
    def _calling(self, loaded: bool = True) -> Iterator[MilvusClient]:
        """A collection can be read only once Milvus has `loaded` it, which a restart may undo."""
        client = self._connected()
        try:
            if loaded and not self._is_loaded:
                if not client.has_collection(self.name, timeout=_SECONDS_TO_ANSWER):
                    raise KSPDError(f"{self.address} does not exist. Make it with `kspd index build` or `index copy`.")
                self._require_ours(client)
                if not client.list_indexes(self.name, timeout=_SECONDS_TO_ANSWER):
                    raise KSPDError(f"{self.address} has no vector index. Give it one in Milvus, or drop it there.")
                if client.get_load_state(self.name, timeout=_SECONDS_TO_ANSWER)["state"] != LoadState.Loaded:
                    client.load_collection(self.name, timeout=_SECONDS_TO_LOAD)
                self._is_loaded = True
            yield client
        except (MilvusException, grpc.RpcError) as error:
            if client is self._client:
                self.close()
            cause = error.message if isinstance(error, MilvusException) else error.details()
            raise KSPDError(f"Milvus failed on {self.address} ({cause}). Check the server, and try again.") from error

    def _require_ours(self, client: MilvusClient) -> None:
        fields = {field["name"] for field in client.describe_collection(self.name, _SECONDS_TO_ANSWER)["fields"]}
        if not fields.issuperset(["row", "vector", "tags", *ITEM_FIELDS]):
            raise KSPDError(f"{self.address} is a collection that kspd did not make. Choose another name.")

    def exists(self) -> bool:
        with self._calling(loaded=False) as client:
            return client.has_collection(self.name, timeout=_SECONDS_TO_ANSWER)

    def create(self, dim: int, index: dict[str, Any]) -> None:
        """`index` describes the vector index."""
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

    def _reading(self, partition: str) -> dict[str, Any]:
        return {"partition_names": [partition], "consistency_level": _CONSISTENCY, "timeout": _SECONDS_TO_ANSWER}

    def count(self, partition: str, condition: str) -> int:
        with self._calling() as client:
            return client.query(self.name, condition, ["count(*)"], **self._reading(partition))[0]["count(*)"]

    def get(self, partition: str, rows: Iterable[int], fields: list[str], dim: int = 1) -> list[Record]:
        """Those of the rows that exist. `dim` is the size of a vector, if `fields` has that."""
        found = []
        for part in _parts(sorted(set(rows)), dim):
            with self._calling() as client:
                found += list(client.query(self.name, is_among(part), fields, **self._reading(partition)))
        return found

    def query(
        self, partition: str, condition: str, fields: list[str], dim: int = 1, limit: int | None = None
    ) -> list[Record]:
        """The records that meet the condition, in the order of their rows. With `limit`, the first so many."""
        size = _records_at_once(dim)
        found = self.some(partition, condition, fields, size)
        if len(found) < size:
            return sorted(found, key=lambda record: record["row"])[:limit]
        found, size = [], min(size, limit or size)
        with self._calling() as client:  # An iterator has no limit on the count, but costs three calls more.
            pages = client.query_iterator(self.name, size, limit or -1, condition, fields, **self._reading(partition))
            while page := pages.next():
                found += page
            pages.close()
        return found

    def some(self, partition: str, condition: str, fields: list[str], limit: int) -> list[Record]:
        """Any `limit` of the records that meet the condition, in one call."""
        with self._calling() as client:
            return list(client.query(self.name, condition, fields, limit=limit, **self._reading(partition)))

    def search(self, queries: np.ndarray, condition: str, k: int, parameters: dict[str, int]) -> list[list[Any]]:
        """Each query's hits among the images, best first."""
        options = {"anns_field": "vector", "search_params": {"metric_type": "IP", "params": parameters}}
        step = max(1, min(_HITS_AT_ONCE // k, _records_at_once(queries.shape[1])))
        found: list[list[Any]] = []
        for start in range(0, len(queries), step):
            with self._calling() as client:
                part = list(queries[start : start + step])
                hits = client.search(self.name, part, condition, k, ITEM_FIELDS, **options, **self._reading(IMAGES))
                found += map(list, hits)
        return found

    def upsert(self, partition: str, records: Sequence[Record]) -> None:
        for part in _parts(records, len(records[0]["vector"]) if records else 1):
            with self._calling() as client:
                client.upsert(self.name, list(part), _SECONDS_TO_ANSWER, partition)

    def delete(self, partition: str, rows: Iterable[int]) -> None:
        for part in _parts(sorted(rows), 1):
            with self._calling() as client:
                client.delete(self.name, filter=is_among(part), partition_name=partition, timeout=_SECONDS_TO_ANSWER)


def _records_at_once(dim: int) -> int:
    return min(_RECORDS_AT_ONCE, _VALUES_AT_ONCE // dim)


def _parts(values: Sequence[Any], dim: int) -> Iterator[Sequence[Any]]:
    size = _records_at_once(dim)
    return (values[start : start + size] for start in range(0, len(values), size))
