"""Fits the weights of the naming rule, by their likelihood, under the recipes `cpu` and `dino`.

python -m benchmarks.naming_weights KEEP DATA [DATA ...]

See `recognition.py` for KEEP. The weights in `_recognition/scores.py` come from birds50, cars49 and grocery.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from benchmarks.measuring import print_table
from benchmarks.open_set import DRAWS, SHOTS, OpenSet
from kspd_retrieval._recognition.scores import NEIGHBOURS, ClassSums, class_terms, fit_damping
from kspd_retrieval._search import nearest

NAMES = ["COSINE", "DOT", "DAMPED", "SMALLNESS", "TIGHTNESS", "NONE", "CROWDING"]


def terms_and_answers(task: OpenSet, gallery: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the terms, (queries, classes + 1, terms), and each query's right class. The last class is "none"."""
    vectors, queries, labels = task.vectors[gallery], task.vectors[task.queries], task.arrays["labels"]
    sums = ClassSums.of(labels[gallery].tolist(), vectors)
    directions, numbers = class_terms(sums, fit_damping(vectors))
    terms = np.zeros((len(queries), len(sums.labels) + 1, len(NAMES)))
    terms[:, :-1, :3] = np.stack([queries @ direction.T for direction in directions], -1)
    terms[:, :-1, 3:5] = np.stack(numbers, -1)
    terms[:, -1, 5], terms[:, -1, 6] = 1, nearest(queries, vectors, NEIGHBOURS)[0][:, -1]
    columns = {label: column for column, label in enumerate(sums.labels)}
    return torch.tensor(terms), torch.tensor([columns.get(label, len(columns)) for label in labels[task.queries]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keep", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    arguments = parser.parse_args()
    tasks = [OpenSet.of(data, recipe, arguments.keep) for data in arguments.data for recipe in ("cpu", "dino")]
    episodes = [
        terms_and_answers(task, np.concatenate([task.old, task.added(shots, draw)]))
        for task in tasks
        for shots in SHOTS
        for draw in range(DRAWS)
    ]
    weights = torch.zeros(len(NAMES), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=300, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        total = sum(torch.nn.functional.cross_entropy(terms @ weights, answers) for terms, answers in episodes)
        total.backward()
        return total

    optimizer.step(loss)
    print_table(NAMES, [[f"{weight:.1f}" for weight in weights.tolist()]])


if __name__ == "__main__":
    main()
