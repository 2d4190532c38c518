"""What each re-ranker adds on unseen classes, to a frozen backbone whose head is fitted on the training classes.

python -m benchmarks.rerank DATA [KEY=VALUE ...]

Up to 500 of the measured images are the queries, and all are searched.
"""

import time

from benchmarks.measuring import print_table
from benchmarks.runs import FROZEN, given_settings, job_of, lead, percent
from kspd_retrieval._embedding import some_of
from kspd_retrieval._search.evaluation import embed_once, reordering
from kspd_retrieval._search.metrics import rank
from kspd_retrieval._search.rerank import KEYPOINTS, RERANKERS

QUERIES = 500
METRICS = ("recall@1", "map@r")


def main() -> None:
    settings = FROZEN | {"data.protocol": "unseen"} | given_settings(__doc__)
    (job := job_of("cpu", settings)).run()
    embedded = embed_once(job.runner, job.splits.test, with_maps=True)
    gallery, held = embedded.among(job.splits.test)
    queries, asked = embedded.among(some_of(gallery, QUERIES))
    search = queries, embedded.vectors[asked], gallery, embedded.vectors[held]
    plain = rank(*search)

    def row(name: str) -> list[str]:
        start = time.perf_counter()
        reranked = rank(*search, reordering(name, embedded, asked, held))
        each = 1000 * (time.perf_counter() - start) / len(queries)
        return [name, *(lead(reranked, plain, metric) for metric in METRICS), f"{each:.1f}"]

    first = ["none", *(percent(plain.metrics[metric]) for metric in METRICS), ""]
    print_table(
        ["re-ranker", "recall@1", "MAP@R", "ms a query"],
        [first, *(row(name) for name in RERANKERS if name != KEYPOINTS)],
    )


if __name__ == "__main__":
    main()
