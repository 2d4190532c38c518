"""Embedding the images of DATA, of which some may be damaged."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from .._console import progress, warn
from .._data import Sample, View, in_background, why_unreadable
from .._distributed import Processes
from .runner import Runner
from .vectors import Chunk

_CHECKED_AT_ONCE = 64


def embed_samples(
    runner: Runner, samples: Sequence[Sample], skipped: list[str], known: Mapping[Path, np.ndarray] | None = None
) -> Iterator[Chunk]:
    """Samples with their embeddings, a batch at a time. Those in `known` come first, and are not read again.

    An image that cannot be read is named in a warning, and in `skipped`.
    """
    if known:
        done = [sample for sample in samples if sample.path in known]
        yield done, np.stack([known[sample.path] for sample in done])
        samples = [sample for sample in samples if sample.path not in known]
    for batch in runner.run_to_cpu([View(sample.path) for sample in samples], ["embedding"], "Embedding"):
        vectors = batch.tensors["embedding"].numpy()
        sound = np.isfinite(vectors).all(1)
        chunk = [samples[position] for position in batch.positions]
        problems = [f"The model gives no finite embedding for {chunk[i].path}." for i in np.flatnonzero(~sound)]
        for problem in batch.problems + problems:
            warn(f"Skipped an image. {problem}")
            skipped.append(problem)
        yield [chunk[i] for i in np.flatnonzero(sound)], vectors[sound]


def unreadable(samples: Sequence[Sample], processes: Processes) -> set[Path]:
    """Decode every image at a small size, and name the damaged ones, before a long run meets them."""
    mine = list(dict.fromkeys(sample.path for sample in samples))[processes.rank :: processes.count]
    parts = [mine[start : start + _CHECKED_AT_ONCE] for start in range(0, len(mine), _CHECKED_AT_ONCE)]
    checked = in_background(lambda paths: [(path, why) for path in paths if (why := why_unreadable(path))], parts)
    found = processes.gather_lists([pair for part in progress(checked, "Checking", len(parts)) for pair in part])
    for _, problem in sorted(found):
        warn(f"Left out an image. {problem}")
    return {path for path, _ in found}
