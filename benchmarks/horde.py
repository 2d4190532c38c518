"""HORDE against its baseline on unseen classes: average pooling, a contrastive loss, and the last stage trained.

python -m benchmarks.horde DATA [KEY=VALUE ...]
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from benchmarks.measuring import print_table
from benchmarks.runs import given_settings, job_of, percent
from kspd_retrieval._data import View
from kspd_retrieval._search import retrieval_metrics

SETTINGS = {
    "data.protocol": "unseen",
    "data.augment": "none",
    "model.pool": "avg",
    "model.stages": 1,
    "loss.softmax": 0.0,
    "loss.metric.MultiSimilarityLoss.weight": 0.0,
    "loss.metric.ContrastiveLoss.weight": 1.0,
    "train.trained_stages": 1,
    "train.head_epochs": 0,
    "train.epochs": 2,
    "train.lr": 1e-4,
    "train.refit": False,
}
HORDE = {"model.horde.dim": 2048, "model.horde.order": 5, "model.horde.joined": True}


def rows(name: str, settings: dict[str, Any]) -> Iterator[list[str]]:
    (job := job_of("cpu", settings)).run()
    images, size = job.splits.test, job.model.neck.out_features
    joined = job.runner.collect([View(image.path) for image in images], ["embedding"], "Embedding").tensors["embedding"]
    parts: dict[str, Tensor] = {f"order {order}": part for order, part in enumerate(joined.split(size, 1), 1)}
    for part, vectors in (parts | {"all orders joined": joined} if len(parts) > 1 else parts).items():
        rows = (vectors / vectors.norm(dim=1, keepdim=True)).numpy()
        metrics = retrieval_metrics(images, rows, images, rows)
        yield [f"{name}, {part}", percent(metrics["recall@1"]), percent(metrics["map@r"])]


def main() -> None:
    settings = SETTINGS | given_settings(__doc__)
    runs = {"baseline": settings, "HORDE": HORDE | settings}
    print_table(["embedding", "recall@1", "MAP@R"], (row for run in runs.items() for row in rows(*run)))


if __name__ == "__main__":
    main()
