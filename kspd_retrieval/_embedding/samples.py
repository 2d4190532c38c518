"""Embeds a list of images, and finds or skips the damaged ones."""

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
    runner: Runner,
    samples: Sequence[Sample],
    skipped: list[str],
    known: Mapping[Path, np.ndarray] | None = None,
) -> Iterator[Chunk]:
    """Yield the samples with their embeddings, one batch at a time.

    Args:
        skipped: A message is appended to this list for each image that is left out, because it
            cannot be read or its embedding is not finite. The message is also shown as a warning.
        known: Embeddings that are already computed. Their samples come first, and are not read.
    """
    if known:
        done = [sample for sample in samples if sample.path in known]
        yield done, np.stack([known[sample.path] for sample in done])
        samples = [sample for sample in samples if sample.path not in known]

    views = [View(sample.path) for sample in samples]
    for batch in runner.run_to_cpu(views, ["embedding"], "Embedding"):
        vectors = batch.tensors["embedding"].numpy()
        is_finite = np.isfinite(vectors).all(1)
        embedded = []
        problems = list(batch.problems)
        for position, finite in zip(batch.positions, is_finite, strict=True):
            sample = samples[position]
            if finite:
                embedded.append(sample)
            else:
                problems.append(f"The model's embedding of {sample.path} is not finite.")
        for problem in problems:
            warn(f"Skipped an image. {problem}")
            skipped.append(problem)
        yield embedded, vectors[is_finite]


def _problems_of(paths: Sequence[Path]) -> list[tuple[Path, str]]:
    """Return each image that cannot be decoded, with the reason."""
    problems = []
    for path in paths:
        if problem := why_unreadable(path):
            problems.append((path, problem))
    return problems


def unreadable(samples: Sequence[Sample], processes: Processes, warns: bool = True) -> set[Path]:
    """Return the paths of the damaged images, and warn about each, before a long run meets them.

    Every image is decoded at a small size. The processes divide the work between them.
    """
    paths = list(dict.fromkeys(sample.path for sample in samples))
    own_paths = paths[processes.rank :: processes.count]
    starts = range(0, len(own_paths), _CHECKED_AT_ONCE)
    batches = [own_paths[start : start + _CHECKED_AT_ONCE] for start in starts]
    own_problems = []
    for batch_problems in progress(in_background(_problems_of, batches), "Checking", len(batches)):
        own_problems += batch_problems

    problems = processes.gather_lists(own_problems)
    for _, problem in sorted(problems) if warns else ():
        warn(f"Left out an image. {problem}")
    return {path for path, _ in problems}
