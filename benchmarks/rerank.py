"""What each re-ranker adds on unseen classes, to a frozen ResNet-18 whose head is fitted on the training classes.

python -m benchmarks.rerank DATA [KEY=VALUE ...]
"""

import time

from benchmarks.measuring import print_table
from benchmarks.runs import FROZEN, given_settings, job_of, percent
from kspd_retrieval._search import retrieval_metrics
from kspd_retrieval._search.evaluation import embed_once, reordering
from kspd_retrieval._search.rerank import RERANKERS


def main() -> None:
    settings = FROZEN | {"data.protocol": "unseen"} | given_settings(__doc__)
    (job := job_of("cpu", settings)).run()
    embedded = embed_once(job.runner, job.splits.test, with_maps=True)
    (images, places), vectors = embedded.among(job.splits.test), embedded.vectors

    def row(name: str | None) -> list[str]:
        start, reorder = time.perf_counter(), reordering(name, embedded, places, places) if name else None
        metrics = retrieval_metrics(images, vectors, images, vectors, reorder)
        each = 1000 * (time.perf_counter() - start) / len(images)
        return [name or "none", percent(metrics["recall@1"]), percent(metrics["map@r"]), f"{each:.1f}"]

    print_table(["re-ranker", "recall@1", "MAP@R", "ms a query"], map(row, [None, *RERANKERS]))


if __name__ == "__main__":
    main()
