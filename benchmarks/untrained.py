"""Retrieval with no training: the compression that `index build` fits, under each pool and on unseen classes.

python -m benchmarks.untrained DATA [KEY=VALUE ...]

DATA has at most 4,096 images in the second half of its classes.
"""

from typing import Any

import numpy as np

from benchmarks.measuring import print_table
from benchmarks.runs import FROZEN, given_settings, job_of, percent
from kspd_retrieval._embedding import fit_to_collection
from kspd_retrieval._search import retrieval_metrics

HEADS = [("avg", 1), ("gem", 1), ("avg", 2), ("gem", 2), ("kspd", 2)]


def row(settings: dict[str, Any], pool: str, stages: int) -> list[object]:
    job = job_of("cpu", settings | {"model.pool": pool, "model.stages": stages})
    images, embedded = job.splits.test, fit_to_collection(job.runner, job.splits.test)
    vectors = np.stack([embedded[image.path] for image in images])
    metrics = retrieval_metrics(images, vectors, images, vectors)
    return [pool, stages, percent(metrics["recall@1"]), percent(metrics["map@r"])]


def main() -> None:
    settings = FROZEN | {"data.protocol": "unseen"} | given_settings(__doc__)
    print_table(["pool", "stages", "recall@1", "MAP@R"], (row(settings, *head) for head in HEADS))


if __name__ == "__main__":
    main()
