"""The paper's comparisons with ResNet-18, and its claim that autograd through `eigh` is unstable.

python -m benchmarks.paper DATA [KEY=VALUE ...]
"""

from collections.abc import Iterator
from typing import Any

import torch

import kspd_retrieval as kr
from benchmarks.matrix import both_passes, kernels, through_eigh
from benchmarks.measuring import print_table
from benchmarks.runs import given_settings, job_of, percent
from kspd_retrieval._data import View
from kspd_retrieval._embedding import some_of
from kspd_retrieval._search import measure

SETTINGS = {
    "model.backbone": "resnet18",
    "model.pool_options.reduce_to": 256,
    "data.image_size": 224,
    "data.crop_pct": 0.95,
    "data.augment": "none",
    "train.trained_stages": 1,
    "train.head_epochs": 10,
    "train.epochs": 1,
    "train.lr": 1e-4,
}
VARIANTS: dict[str, dict[str, Any]] = {
    "power, batch norm": {},
    "logarithm, batch norm": {"model.pool_options.function": "log"},
    "covariance, batch norm": {"model.pool": "cov"},
    "power, signed square root": {"model.norm": "sqrt"},
    "power, nothing": {"model.norm": "none"},
}
BATCHES, BATCH = 20, 20


def frozen_and_fine_tuned(settings: dict[str, Any]) -> Iterator[str]:
    """One run, measured after each phase."""
    job = job_of("paper", settings)
    *frozen, fine_tuning = job.phases()
    for phases in (frozen, [fine_tuning]):
        job.run_phases(phases)
        yield percent(measure(job.runner, job.splits.test, job.splits.test).metrics["top1"])


def unstable_batches(settings: dict[str, Any]) -> Iterator[list[object]]:
    job = job_of("paper", settings)
    views = some_of([View(sample.path) for sample in job.splits.train], BATCHES * BATCH)
    maps = job.runner.collect(views, ["last_map"], "Sampling").tensors["last_map"]
    for name, root in {"autograd through eigh": through_eigh, "ours": lambda K: kr.matrix_power(K, 0.5)}.items():
        failed = 0
        for K in map(kernels, maps.split(BATCH)):
            try:
                failed += not both_passes(root, K, torch.randn_like(K))[1].isfinite().all()
            except torch.linalg.LinAlgError:
                failed += 1
        yield [name, f"{failed} of {BATCHES}"]


def main() -> None:
    settings = SETTINGS | given_settings(__doc__)
    print_table(["square root", "batches with a non-finite gradient"], unstable_batches(settings))
    rows = ([name, *frozen_and_fine_tuned(settings | variant)] for name, variant in VARIANTS.items())
    print_table(["top-1, %", "frozen", "fine-tuned"], rows)


if __name__ == "__main__":
    main()
