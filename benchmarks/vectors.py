"""Large sets of vectors for the index benchmarks, mixed from real embeddings.

kspd index build SMALL PHOTOS && kspd embed SMALL PHOTOS --out real.npz
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import faiss
import numpy as np

from kspd_retrieval import Result

LARGE = "large"
_LARGE_SHARE = 0.04


@dataclass(frozen=True)
class Mixer:
    """A mixed vector's class is that of its first ingredient, so a class is a cluster."""

    real: np.ndarray
    fingerprint: str

    @classmethod
    def of(cls, file: str) -> Self:
        with np.load(file) as arrays:
            return cls(arrays["embeddings"], str(arrays["fingerprint"]))

    def mixed(self, count: int, seed: int, of_large_class: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Mix each vector from a real one, one of its 50 neighbours, and two others. Return them and their firsts."""
        real, rng = self.real, np.random.default_rng(seed)
        neighbours = faiss.knn(real, real, 50, faiss.METRIC_INNER_PRODUCT)[1]
        firsts = rng.integers(self._large_size if of_large_class else len(real), size=count)
        vectors = np.empty((count, real.shape[1]), np.float32)
        for start in range(0, count, 10_000):
            first = firsts[start : start + 10_000]
            near, others = (
                neighbours[first, rng.integers(50, size=len(first))],
                rng.integers(len(real), size=(2, len(first))),
            )
            shares = rng.random((3, len(first), 1), np.float32)
            rest = shares[0] * real[near] + (shares[1] * real[others[0]] + shares[2] * real[others[1]]) / 2
            vectors[start : start + 10_000] = real[first] + rest
        faiss.normalize_L2(vectors)
        return vectors, firsts

    @property
    def _large_size(self) -> int:
        return round(_LARGE_SHARE * len(self.real))

    def labels(self, firsts: np.ndarray) -> np.ndarray:
        """Each real image is a class, except that the first 4% of them make one large class."""
        return np.where(firsts < self._large_size, LARGE, firsts.astype(str))

    def write(self, file: Path, vectors: np.ndarray, labels: np.ndarray, start: int = 0) -> Path:
        """Write them as DATA, in which image n is /photos/n.jpg, and its column `half` is n % 2."""
        numbers = range(start, start + len(vectors))
        paths, meta = [f"/photos/{n}.jpg" for n in numbers], [json.dumps({"half": str(n % 2)}) for n in numbers]
        arrays = {"embeddings": vectors, "paths": paths, "labels": labels, "meta": meta}
        np.savez(file, format_version=2, fingerprint=self.fingerprint, **arrays)
        return file


def numbers_in(results: list[Result]) -> list[list[int]]:
    return [[int(Path(match.path).stem) for match in result.matches] for result in results]


def recall(truth: np.ndarray, found: list[list[int]] | np.ndarray) -> float:
    return float(np.mean([np.isin(*pair) for pair in zip(truth, found, strict=True)]))
