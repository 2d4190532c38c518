"""The head `tuned` with each of its changes undone, on a frozen ResNet-18.

python -m benchmarks.ablation DATA PROTOCOL
"""

import argparse
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

from benchmarks.measuring import print_table
from benchmarks.runs import FROZEN, job_of, metrics_of, percent
from kspd_retrieval._embedding import compression

VARIANTS: dict[str, dict[str, Any]] = {
    "the head tuned": {},
    "the last stage alone": {"model.stages": 1},
    "no focus": {"model.focus": False},
    "no whitening within classes": {"train.whitening": 0.0},
    "no windows": {},
    "batch norm": {"model.norm": "batch"},
    "the whole descriptor": {"model.embed_dim": 0},
    "channels at unit length": {"model.pool_options.softness": 0.0},
    "256 channels": {"model.pool_options.reduce_to": 256},
    "a sketch of 8,192": {"model.sketch_dim": 8192},
}


def row(name: str, settings: dict[str, Any]) -> list[str]:
    job = job_of("cpu", settings | VARIANTS[name])
    with patch.object(compression, "_WINDOWS_SHARE", 0) if name == "no windows" else nullcontext():
        job.run()
    metrics = metrics_of(job)
    return [name, *(percent(metrics[key]) if key in metrics else "" for key in ("top1", "recall@1", "map@r"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("protocol", choices=["seen", "unseen"])
    parser.add_argument("--skip", nargs="*", default=[], choices=VARIANTS)
    arguments = parser.parse_args()
    settings = FROZEN | {"model.head": "tuned", "data.root": arguments.data, "data.protocol": arguments.protocol}
    print_table(
        ["head", "top-1", "recall@1", "MAP@R"], (row(name, settings) for name in VARIANTS if name not in arguments.skip)
    )


if __name__ == "__main__":
    main()
