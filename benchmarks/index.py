"""Builds, searches and serves indexes in folders, beside bare FAISS. See `vectors.py` for SMALL and real.npz.

python -m benchmarks.index SMALL real.npz [COUNT ...]
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import faiss
import numpy as np

import kspd_retrieval as kr
from benchmarks.measuring import interleaved, peak_megabytes, print_table, seconds
from benchmarks.vectors import LARGE, Mixer, numbers_in, recall
from tests.serving import Server, jpeg

QUERIES, K, ROUNDS = 1000, 10, 9
CHECKED = 200  # Recall is measured on this many of the queries.


def true_neighbours(
    queries: np.ndarray, vectors: np.ndarray, allowed: np.ndarray, labels: np.ndarray | None = None
) -> np.ndarray:
    """By brute force. With `labels`, the best image of each label."""
    rows = np.flatnonzero(allowed)
    orders = (rows[np.argsort(-scores[rows])] for scores in queries[:CHECKED] @ vectors.T)
    if labels is None:
        return np.array([order[:K] for order in orders])
    classes = np.unique(labels, return_inverse=True)[1]
    return np.array([order[np.sort(np.unique(classes[order], return_index=True)[1])[:K]] for order in orders])


def searches(index: kr.Index, mixer: Mixer, vectors: np.ndarray, labels: np.ndarray) -> Iterator[list[object]]:
    """The peer is the index's own FAISS index, with the same parameters. It gets the same queries."""
    tuned = index._store.read(index._store.searcher).snapshot.faiss_index
    bare = tuned.index
    anywhere, near_large = mixer.mixed(QUERIES, 1)[0], mixer.mixed(QUERIES, 2, of_large_class=True)[0]
    everything = np.ones(len(vectors), bool)

    def row(name: str, queries: np.ndarray, allowed: np.ndarray, **options: object) -> list[object]:
        peers = {"ours": partial(index.search, queries, K, **options), "plain": partial(bare.search, queries, K)}
        truth = true_neighbours(queries, vectors, allowed, labels if "one_per_label" in options else None)
        selected = ["", ""]
        if not allowed.all():
            bits = np.packbits(allowed, bitorder="little")
            selector = faiss.IDSelectorBitmap(bits)
            parameters = faiss.SearchParametersIVF(sel=selector, nprobe=max(1, tuned.tuning.width))
            peers["selector"] = partial(bare.search, queries, K, params=parameters)
        ours = recall(truth, numbers_in(peers["ours"]()[:CHECKED]))
        times = interleaved(peers, ROUNDS, rest=0.2)
        if "selector" in peers:
            theirs = recall(truth, peers["selector"]()[1][:CHECKED])
            selected = [f"{times['ours'] / times['selector']:.2f}", f"{theirs:.3f}"]
        return [name, f"{1000 * times['ours']:.0f}", f"{ours:.3f}", f"{times['ours'] / times['plain']:.2f}", *selected]

    yield row("plain", anywhere, everything)
    yield row("a filter that passes half", anywhere, np.arange(len(vectors)) % 2 == 0, where={"half": "0"})
    yield row("one_per_label", anywhere, everything, one_per_label=True)
    yield row("one_per_label, near a large class", near_large, everything, one_per_label=True)
    index.remove(label=LARGE)
    yield row("near that class, once it is removed", near_large, labels != LARGE)


def serving(index: kr.Index, folder: Path, mixer: Mixer, count: int) -> list[object]:
    """Leave a snapshot and a calibration due. The server's first add starts them, and two clients keep it busy."""
    vectors, firsts = mixer.mixed(max(2100, count // 16), 3)
    with patch("kspd_retrieval._index.upkeep.catch_up"):
        index.add(mixer.write(folder.with_name("more.npz"), vectors, mixer.labels(firsts), start=count))
    (snapshot,) = folder.glob("snapshot-*")
    with Server(folder) as server, ThreadPoolExecutor(2) as pool:
        server.query(jpeg(0)).raise_for_status()
        began = time.monotonic()

        def keep_sending(send: object) -> list[float]:
            times, until = [], None
            for seed in itertools.count():
                times.append(seconds(lambda seed=seed: send(jpeg(1, seed)).raise_for_status()))
                time.sleep(0.2)
                if until is None and not snapshot.exists():  # The calibration follows the snapshot.
                    until = time.monotonic() + 15
                if until and time.monotonic() > until:
                    return times
            raise AssertionError

        queries, adds = pool.map(keep_sending, [server.query, partial(server.add, label="taught")])
    slowest = [f"{max(times):.2f} of {len(times)}" for times in (queries, adds)]
    return [f"{time.monotonic() - began - 15:.0f}", *slowest]


def measure(model: str, mixer: Mixer, count: int, folder: Path) -> None:
    vectors, firsts = mixer.mixed(count, 0)
    labels, took = mixer.labels(firsts), []
    build = partial(kr.Index.build, folder / "index", mixer.write(folder / "v.npz", vectors, labels), model)
    memory = peak_megabytes(lambda: took.append(seconds(build)))
    index = kr.Index.open(folder / "index")
    info = index.info()
    print(
        f"\n{count:,} vectors in {info['labels']:,} classes, {info['preset']}: "
        f"built in {took[0]:.0f} s and {memory:.0f} MB"
    )
    header = [
        "1,000 queries",
        "ms",
        "recall@10",
        "times a plain FAISS search",
        "times FAISS with a selector",
        "its recall@10",
    ]
    print_table(header, searches(index, mixer, vectors, labels))
    header = ["writing a snapshot, s", "slowest query, s", "slowest add, s"]
    print_table(header, [serving(index, folder / "index", mixer, count)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("vectors", help="what `kspd embed` wrote with that model")
    parser.add_argument("counts", nargs="*", type=int, default=[30_000, 300_000])
    arguments = parser.parse_args()
    for count in arguments.counts:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            measure(arguments.model, Mixer.of(arguments.vectors), count, Path(folder))


if __name__ == "__main__":
    main()
