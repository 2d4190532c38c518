"""What each re-ranker adds on unseen classes, to a frozen ResNet-18 whose head is fitted on the training classes.

python -m benchmarks.rerank DATA [KEY=VALUE ...]
"""

import time

from benchmarks.measuring import print_table
from benchmarks.runs import FROZEN, given_settings, job_of, percent
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import Cache, View, collect
from kspd_retrieval._search import retrieval_metrics
from kspd_retrieval._search.evaluation import reordering
from kspd_retrieval._search.rerank import RERANKERS


def main() -> None:
    settings = FROZEN | {"data.protocol": "unseen"} | given_settings(__doc__)
    (job := job_of("cpu", settings)).run()
    images, maps = list(job.splits.test), Cache(Processes.single("cpu"))
    views, places = [View(image.path) for image in images], list(range(len(images)))
    embedded, local = collect(job.feed.apply(lambda m: [job.model.from_maps(m)[1], m[-1]], views, "Embedding")).tensors
    maps.put(views, [local])
    vectors = embedded.numpy()

    def row(name: str | None) -> list[str]:
        start, reorder = time.perf_counter(), name and reordering(name, images, vectors, maps, places, places)
        metrics = retrieval_metrics(images, vectors, images, vectors, reorder or None)
        each = 1000 * (time.perf_counter() - start) / len(images)
        return [name or "none", percent(metrics["recall@1"]), percent(metrics["map@r"]), f"{each:.1f}"]

    print_table(["re-ranker", "recall@1", "MAP@R", "ms a query"], map(row, [None, *RERANKERS]))


if __name__ == "__main__":
    main()
