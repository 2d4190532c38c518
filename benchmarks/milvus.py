"""Builds, searches and serves indexes in Milvus Standalone, beside bare pymilvus. See `vectors.py` for the arguments.

python -m tests.milvus python -m benchmarks.milvus SMALL real.npz
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import faiss
import numpy as np
from pymilvus import MilvusClient

import kspd_retrieval as kr
from benchmarks.measuring import interleaved, print_table, seconds
from benchmarks.vectors import Mixer, numbers_in, recall
from tests.milvus import PORT_VARIABLE, Milvus
from tests.serving import Server, jpeg

COUNT, K = 30_000, 10


def searches(index: kr.Index, bare: MilvusClient, name: str, queries: np.ndarray) -> Iterator[list[object]]:
    """The peer asks for the same fields, as thoroughly. Only with strong consistency does it see every change."""
    for size in (1, 100):
        options = {"limit": K, "output_fields": ["id", "label", "details"], "partition_names": ["images"]}
        search = partial(bare.search, name, list(queries[:size]), search_params={"params": {"ef": 128}}, **options)

        def peer(level: str, search: partial = search) -> object:
            return [[hit["entity"] for hit in hits] for hits in search(consistency_level=level)]

        peers = {"ours": partial(index.search, queries[:size], K)} | {
            level: partial(peer, level) for level in ("Bounded", "Strong")
        }
        times = interleaved(peers, 31)
        yield [
            size,
            f"{1000 * times['ours']:.1f}",
            *(f"{times['ours'] / times[level]:.2f}" for level in ("Strong", "Bounded")),
        ]


def growth(milvus: Milvus, model: str, mixer: Mixer, classes: int, folder: Path) -> list[float]:
    """Return the seconds of a build, of an add and of listing the classes, with two images in each class."""
    file = mixer.write(
        folder / "classes.npz", mixer.mixed(2 * classes, 4)[0], (np.arange(2 * classes) // 2).astype(str)
    )
    indexes = []
    build = seconds(lambda: indexes.append(kr.Index.build(milvus.new_address(), file, model)))
    adds = [seconds(partial(indexes[0].add_image, jpeg(1, seed), "0")) for seed in range(9)]
    return [build, statistics.median(adds), seconds(partial(indexes[0]._store.read, indexes[0]._store.class_sizes))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("vectors", help="what `kspd embed` wrote with that model")
    arguments = parser.parse_args()
    milvus, mixer = Milvus(int(os.environ[PORT_VARIABLE])), Mixer.of(arguments.vectors)
    bare, address = MilvusClient(f"http://127.0.0.1:{milvus.port}"), milvus.new_address()
    name = address.rpartition("/")[2]
    (vectors, firsts), queries = mixer.mixed(COUNT, 0), mixer.mixed(1000, 1)[0]

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        index = kr.Index.build(address, mixer.write(folder / "v.npz", vectors, mixer.labels(firsts)), arguments.model)
        while bare.describe_index(name, "vector")["pending_index_rows"]:
            time.sleep(1)
        bare.release_collection(name)  # So that every segment is searched through its graph.
        bare.load_collection(name)
        truth = faiss.knn(queries, vectors, K, faiss.METRIC_INNER_PRODUCT)[1]
        print(f"\n{COUNT:,} vectors, auto: recall@10 {recall(truth, numbers_in(index.search(queries, K))):.3f}")
        header = ["queries", "ms", "times pymilvus, strong consistency", "times pymilvus, bounded consistency"]
        print_table(header, searches(index, bare, name, queries))

        with Server(address, "--model", arguments.model) as server, ThreadPoolExecutor(10) as pool:
            began = time.monotonic()
            adds = pool.map(partial(server.add, label="taught"), [jpeg(1, seed) for seed in range(10)])
            succeeded = sum(response.status_code == 201 for response in adds)
            print(f"\n{succeeded} of 10 simultaneous adds succeeded, in {time.monotonic() - began:.1f} s")
        bare.drop_collection(name)

        small, large = (growth(milvus, arguments.model, mixer, classes, folder) for classes in (2000, 20_000))
        rows = zip(["a build", "an add", "listing the classes"], small, large, strict=True)
        print_table(
            ["seconds", "2,000 classes", "20,000 classes", "ratio"],
            [[name, f"{a:.2f}", f"{b:.2f}", f"{b / a:.1f}"] for name, a, b in rows],
        )


if __name__ == "__main__":
    main()
