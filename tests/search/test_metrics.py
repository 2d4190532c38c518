import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kspd_retrieval as kr
from kspd_retrieval._data import Sample
from kspd_retrieval._search import retrieval_metrics


def samples(labels):
    return [Sample(Path(f"/{i}.jpg"), str(label)) for i, label in enumerate(labels)]


def on_a_circle(*degrees):
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], 1).astype(np.float32)


def test_a_case_worked_by_hand():
    # Each query's ranking, with + for its own class:   a0: +-+-   a10: +-+-   b25: ---+   a45: -++-   b100: -+--
    images, vectors = samples("aabab"), on_a_circle(0, 10, 25, 45, 100)
    found = retrieval_metrics(images, vectors, images, vectors)
    expected = {"recall@1": 2 / 5, "recall@2": 4 / 5, "recall@4": 1, "recall@8": 1, "map@r": (0.5 + 0.5 + 0.25) / 5}
    assert found == pytest.approx(expected | {"queries": 5})


def test_a_query_is_left_out_by_identity_and_not_as_the_first_hit():
    images, vectors = samples("abab"), on_a_circle(0, 0, 90, 90)  # Each has a twin of the other class.
    assert retrieval_metrics(images, vectors, images, vectors)["recall@1"] == 0


def test_classes_of_one_image_cannot_be_measured():
    with pytest.raises(kr.KSPDError, match="nothing to retrieve"):
        retrieval_metrics(samples("ab"), on_a_circle(0, 9), samples("ab"), on_a_circle(0, 9))


# Importing the calculator patches FAISS for the whole process.
CALCULATOR = """
import json, sys, numpy, torch
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
x, y = (torch.from_numpy(array) for array in numpy.load(sys.argv[1]).values())
calculator = AccuracyCalculator(("precision_at_1", "mean_average_precision_at_r"), device=torch.device("cpu"))
print(json.dumps([calculator.get_accuracy(x, y), calculator.get_accuracy(x[:50], y[:50], x[50:], y[50:])]))
"""


def test_the_metrics_agree_with_pytorch_metric_learning(tmp_path):
    rng = np.random.default_rng(0)
    labels = np.r_[99, rng.integers(12, size=199)]
    x = (rng.normal(size=(100, 8))[labels] + rng.normal(size=(200, 8))).astype(np.float32)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    np.savez(tmp_path / "case.npz", x, labels)
    theirs = json.loads(subprocess.check_output([sys.executable, "-c", CALCULATOR, tmp_path / "case.npz"]))
    images = samples(labels)
    ours = retrieval_metrics(images, x, images, x), retrieval_metrics(images[:50], x[:50], images[50:], x[50:])
    for found, expected in zip(ours, theirs, strict=True):
        assert found["recall@1"] == pytest.approx(expected["precision_at_1"])
        assert found["map@r"] == pytest.approx(expected["mean_average_precision_at_r"])
