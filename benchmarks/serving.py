"""`kspd serve` under 16 clients on loopback, beside `kspd embed` on the same images. Then queries beside writes.

python -m benchmarks.serving INDEX DATA [--images 600] [--rounds 3] [--minutes 10]

The index is copied first. The clients share the server's cores.
"""

import argparse
import itertools
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil

from benchmarks.measuring import print_table, seconds
from kspd_retrieval._data import read_data
from kspd_retrieval._embedding import some_of
from kspd_retrieval._workflows.embed import embed

CLIENTS, WRITERS, KEPT_BY_A_WRITER, STALLED = 16, 2, 20, 64
BOUNDARY = "7c1f0b6e5d4a4f8b9e2d"
HEADERS = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}", "Authorization": f"Bearer {BOUNDARY}"}


def form(image: bytes, **fields: str) -> bytes:
    start = f"--{BOUNDARY}\r\nContent-Disposition: form-data; name="
    texts = "".join(f'{start}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items())
    return f'{texts}{start}"image"; filename="a.jpg"\r\n\r\n'.encode() + image + f"\r\n--{BOUNDARY}--\r\n".encode()


def call(connection: HTTPConnection, method: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    connection.request(method, path, body, HEADERS)
    response = connection.getresponse()
    return response.status, response.read()


@contextmanager
def served(index: Path) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "kspd_retrieval", "serve", index, "--port", "0"]
    with subprocess.Popen(command, env=os.environ | {"KSPD_TOKEN": BOUNDARY}, stdout=subprocess.PIPE) as process:
        try:
            yield urlsplit(process.stdout.readline().decode()).netloc, psutil.Process(process.pid)
        finally:
            process.terminate()


def query_all(address: str, images: Iterator[bytes]) -> list[tuple[int, float]]:
    """Return each query's status and seconds. A client sends its next query as soon as it has an answer."""

    def client(_: int) -> list[tuple[int, float]]:
        outcomes = []
        with closing(HTTPConnection(address)) as connection:
            for image in images:
                start = time.perf_counter()
                status, _ = call(connection, "POST", "/v1/query", form(image))
                outcomes.append((status, time.perf_counter() - start))
        return outcomes

    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(itertools.chain(*pool.map(client, range(CLIENTS))))


def compare(address: str, index: Path, files: list[Path], rounds: int) -> None:
    """`kspd embed` runs in this process. Its time to load the model and embed one image is subtracted."""
    images, rates, latencies = [file.read_bytes() for file in files], {"embed": [], "serve": []}, []

    def embedding(some: list[Path]) -> float:
        with tempfile.TemporaryDirectory() as folder:
            (table := Path(folder, "images.csv")).write_text("\n".join(["path", *map(str, some)]))
            return seconds(lambda: embed(index, table, Path(folder, "vectors.npz"), None, None))

    embedding(files[:CLIENTS])
    query_all(address, iter(images[: 4 * CLIENTS]))
    for _ in range(rounds):
        rates["embed"].append((len(files) - 1) / (embedding(files) - embedding(files[:1])))
        start, outcomes = time.perf_counter(), query_all(address, iter(images))
        rates["serve"].append(sum(status == 200 for status, _ in outcomes) / (time.perf_counter() - start))
        latencies += [1000 * took for _, took in outcomes]
    peer, ours = map(statistics.median, rates.values())
    row = [
        f"{peer:.1f}",
        f"{ours:.1f}",
        f"{ours / peer:.2f}",
        *(f"{t:.0f}" for t in np.percentile(latencies, [50, 99])),
    ]
    print_table(["embed, images a second", "serve", "ratio", "p50, ms", "p99, ms"], [row])


def beside_stalled_uploads(address: str, image: bytes) -> None:
    """Each stalled client sends its headers and half of an image, and then nothing."""

    def slowest() -> float:
        outcomes = [outcome for _ in range(10) for outcome in query_all(address, iter([image]))]
        return max(took if status == 200 else math.inf for status, took in outcomes)

    alone, body = slowest(), form(image)
    with ExitStack() as stalled:
        for _ in range(STALLED):
            connection = stalled.enter_context(closing(HTTPConnection(address)))
            connection.request("POST", "/v1/query", body[: len(body) // 2], HEADERS | {"Content-Length": len(body)})
        time.sleep(1)
        print_table(
            ["slowest of ten queries, s", f"beside {STALLED} stalled uploads"], [[f"{alone:.2f}", f"{slowest():.2f}"]]
        )


def endure(address: str, server: psutil.Process, files: list[Path], minutes: int) -> None:
    """The writers add images under new labels and remove their oldest, so the index keeps its size."""
    images, numbers = [file.read_bytes() for file in files], itertools.count()
    added: list[list[str]] = [[] for _ in range(WRITERS)]

    def write(ids: list[str], until: float) -> list[int]:
        statuses = []
        with closing(HTTPConnection(address)) as connection:
            while time.monotonic() < until:
                n = next(numbers)
                body = form(images[n % len(images)], label=f"new {n // 3}", id=f"added-{n}")
                status, answer = call(connection, "POST", "/v1/images", body)
                statuses.append(status)
                if status == 201:
                    ids.append(json.loads(answer)["id"])
                if len(ids) > KEPT_BY_A_WRITER:
                    statuses.append(call(connection, "DELETE", f"/v1/images/{ids.pop(0)}")[0])
        return statuses

    def minute(number: int) -> list[object]:
        until = time.monotonic() + 60
        with ThreadPoolExecutor(WRITERS) as pool:
            writers = [pool.submit(write, ids, until) for ids in added]
            queries = query_all(
                address, itertools.takewhile(lambda _: time.monotonic() < until, itertools.cycle(images))
            )
            writes = [status for writer in writers for status in writer.result()]
        failures = Counter(status for status in [*writes, *(status for status, _ in queries)] if status >= 300)
        return [number, len(queries), len(writes), dict(failures) or "none", server.memory_info().rss // 10**6]

    print_table(["minute", "queries", "writes", "failures", "memory, MB"], map(minute, range(1, minutes + 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", type=Path)
    parser.add_argument("data")
    parser.add_argument("--images", type=int, default=600)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--minutes", type=int, default=10)
    arguments = parser.parse_args()
    files = [sample.path for sample in some_of(read_data(arguments.data).samples, arguments.images)]
    with tempfile.TemporaryDirectory() as folder:
        index = shutil.copytree(arguments.index, Path(folder, "index"))
        with served(index) as (address, server):
            compare(address, index, files, arguments.rounds)
            beside_stalled_uploads(address, files[0].read_bytes())
            endure(address, server, files, arguments.minutes)


if __name__ == "__main__":
    main()
