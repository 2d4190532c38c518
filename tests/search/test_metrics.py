import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kspd_retrieval as kr
from kspd_retrieval._data import Sample
from kspd_retrieval._search import metrics, nearest, retrieval_metrics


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


def slowly(queries, x, gallery, y):
    """The definitions, a query at a time."""
    rows = []
    for query, vector in zip(queries, x, strict=True):
        ranked = [gallery[i] for i in np.argsort(-(y @ vector)) if gallery[i].path != query.path]
        hits = [image.label == query.label for image in ranked]
        if r := sum(hits):
            precision = sum(sum(hits[: i + 1]) / (i + 1) for i in range(r) if hits[i]) / r
            rows.append([*(any(hits[:k]) for k in (1, 2, 4, 8)), precision])
    return [*np.mean(rows, 0), len(rows)]


@pytest.mark.parametrize("seed", range(8))
def test_blocks_give_what_the_definitions_give(seed, monkeypatch):
    monkeypatch.setattr(metrics, "_NEIGHBOURS_IN_A_BLOCK", 100)
    rng = np.random.default_rng(seed)
    count = 9 if seed < 2 else 150
    images, x = samples(rng.zipf(1.7, count) % 30), rng.normal(size=(count, 4)).astype(np.float32)
    asked, held = slice(count // 2), slice(count // 4, None)  # Some queries are in the gallery, and some are not.
    case = images[asked], x[asked], images[held], x[held]
    assert list(retrieval_metrics(*case).values()) == pytest.approx(slowly(*case))


def test_one_large_class_makes_only_its_own_queries_search_deep(monkeypatch):
    searches = []
    monkeypatch.setattr(metrics, "nearest", lambda x, y, k, _: searches.append((len(x), k)) or nearest(x, y, k))
    images = samples([-1] * 100 + list(range(100)) * 2)
    vectors = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
    retrieval_metrics(images, vectors, images, vectors)
    assert sorted(searches) == [(100, 100), (200, 9)]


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
