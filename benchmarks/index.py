"""Builds and searches indexes of 100,000 and 1,000,000 vectors, which are mixtures of real embeddings.

kspd index build SMALL PHOTOS && kspd embed SMALL PHOTOS --out real.npz
python -m benchmarks.index SMALL real.npz
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import faiss
import numpy as np

import kspd_retrieval as kr
from benchmarks.measuring import interleaved, peak_megabytes, print_table, seconds

QUERIES, K = 1000, 10
CASES = ["100000:auto:1000", "100000:auto:100000", "1000000:auto:1000"]


def mixed(real: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Mix each vector from a real one, one of its 50 neighbours, and two other real ones."""
    rng, neighbours = np.random.default_rng(seed), faiss.knn(real, real, 50, faiss.METRIC_INNER_PRODUCT)[1]
    vectors = np.empty((count, real.shape[1]), np.float32)
    for part in np.array_split(vectors, max(1, count // 10_000)):
        first, second, third = rng.integers(len(real), size=(3, len(part)))
        near, shares = neighbours[first, rng.integers(50, size=len(part))], rng.random((3, len(part), 1), np.float32)
        part[:] = real[first] + shares[0] * real[near] + (shares[1] * real[second] + shares[2] * real[third]) / 2
    faiss.normalize_L2(vectors)
    return vectors


def measure(
    model: str, real: np.ndarray, fingerprint: str, count: int, preset: str, classes: int, folder: Path
) -> list[object]:
    def write(vectors: np.ndarray, start: int) -> Path:
        numbers = range(start, start + len(vectors))
        paths, labels = [f"/photos/{n}.jpg" for n in numbers], [str(n % classes) for n in numbers]
        np.savez(
            folder / "v.npz", embeddings=vectors, paths=paths, labels=labels, format_version=1, fingerprint=fingerprint
        )
        return folder / "v.npz"

    vectors, queries, took = mixed(real, count, 0), mixed(real, QUERIES, 1), []
    truth = faiss.knn(queries, vectors, K, faiss.METRIC_INNER_PRODUCT)[1]
    build = partial(kr.Index.build, folder / "index", write(vectors, 0), model, preset=preset)
    del vectors
    memory = peak_megabytes(lambda: took.append(seconds(build)))

    index = kr.Index.open(folder / "index")
    found = [[int(Path(match.path).stem) for match in result.matches] for result in index.search(queries, K)]
    recall = np.mean([np.isin(*pair) for pair in zip(truth, found, strict=True)])
    bare = index._store._searcher.snapshot.index  # The same FAISS index, with the same parameters.
    times = interleaved({"ours": partial(index.search, queries, K), "bare": partial(bare.search, queries, K)}, 9)
    adding = [seconds(partial(index.add, write(mixed(real, 100, 2 + i), count + 100 * i))) for i in range(7)]
    return [
        f"{count:,}",
        index.info()["preset"],
        f"{classes:,}",
        f"{took[0]:.0f}",
        f"{memory:.0f}",
        f"{recall:.3f}",
        f"{1000 * times['ours']:.0f}",
        f"{times['ours'] / times['bare']:.2f}",
        f"{1000 * statistics.median(adding):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("vectors", help="what `kspd embed` wrote with that model")
    parser.add_argument("cases", nargs="*", default=CASES, help="COUNT:PRESET:CLASSES")
    arguments = parser.parse_args()
    with np.load(arguments.vectors) as arrays:
        real, fingerprint = arrays["embeddings"], str(arrays["fingerprint"])

    def row(case: str) -> list[object]:
        count, preset, classes = case.split(":")
        with tempfile.TemporaryDirectory() as folder:
            return measure(arguments.model, real, fingerprint, int(count), preset, int(classes), Path(folder))

    header = [
        "vectors",
        "preset",
        "classes",
        "build, s",
        "build, MB",
        "recall@10",
        "1,000 queries, ms",
        "times FAISS",
        "add 100, ms",
    ]
    print_table(header, map(row, arguments.cases))


if __name__ == "__main__":
    main()
