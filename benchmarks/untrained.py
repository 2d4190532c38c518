"""Retrieval with no labels: the compression that `index build` fits, under each pool and on unseen classes.

python -m benchmarks.untrained DATA [KEY=VALUE ...]

DATA has at most 4,096 images in the second half of its classes.
"""

from typing import Any

import numpy as np

from benchmarks.measuring import print_table
from benchmarks.runs import FROZEN, given_settings, job_of, lead, percent
from kspd_retrieval._embedding import fit_to_collection
from kspd_retrieval._search.metrics import Ranking, rank

BASELINES = [("avg", 1), ("gem", 1), ("avg", 2), ("gem", 2)]
METRICS = ("recall@1", "map@r")


def ranking_of(settings: dict[str, Any], pool: str, stages: int) -> Ranking:
    job = job_of("cpu", settings | {"model.pool": pool, "model.stages": stages}, chooses=False)
    images, embedded = job.splits.test, fit_to_collection(job.runner, job.splits.test).embeddings
    vectors = np.stack([embedded[image.path] for image in images])
    return rank(images, vectors, images, vectors)


def main() -> None:
    settings = FROZEN | {"data.protocol": "unseen"} | given_settings(__doc__)
    heads = [("cls", 1), *BASELINES] if job_of("cpu", settings, chooses=False).model.head.join else BASELINES
    baselines = {head: ranking_of(settings, *head) for head in heads}
    ours = ranking_of(settings, "kspd", 2)

    rankings = baselines | {("kspd", 2): ours}
    rows = [[*head, *(percent(ranking.metrics[name]) for name in METRICS)] for head, ranking in rankings.items()]
    best = {name: max(baselines.values(), key=lambda ranking: ranking.metrics[name]) for name in METRICS}
    rows.append(["its lead", "", *(lead(ours, best[name], name) for name in METRICS)])
    print_table(["pool", "stages", "recall@1", "MAP@R"], rows)


if __name__ == "__main__":
    main()
