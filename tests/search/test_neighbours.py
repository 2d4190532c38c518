import sys

import numpy as np
import pytest
import torch

from kspd_retrieval._index.folder.faiss_index import FaissIndex, Tuning, empty_index
from kspd_retrieval._search import faiss_library, neighbours
from tests.index.vectors import vectors_of
from tests.launching import ENVIRONMENT, finish, start


@pytest.mark.parametrize("k", [1, 45, 500])
def test_the_search_for_a_gpu_finds_what_faiss_finds(k, monkeypatch):
    monkeypatch.setattr(neighbours, "_QUERIES_AT_ONCE", 7)
    monkeypatch.setattr(neighbours, "_VECTORS_AT_ONCE", 30)
    queries, vectors = vectors_of(range(1000, 1020)), vectors_of(range(100))
    found = neighbours.nearest_by_torch(queries, vectors, k, torch.device("cpu"))
    np.testing.assert_allclose(found, neighbours.nearest(queries, vectors, k), atol=1e-6)


def test_only_kinds_that_a_gpu_can_search_are_sent_there():
    presets = ["exact", "half", "hnsw", "ivf-sq", "ivf-pq"]
    assert [name for name in presets if FaissIndex(empty_index(name, 1000, 64), None, Tuning()).has_gpu_form] == [
        "exact",
        "ivf-sq",
        "ivf-pq",
    ]


@pytest.mark.parametrize(("program", "count"), [("import os; os.abort()", 0), ("print(2)", 2)])
def test_an_abort_while_counting_gpus_means_none(program, count, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # For any core file.
    monkeypatch.setattr(faiss_library, "_ASK_FOR_GPUS", program)
    assert faiss_library.count_gpus.__wrapped__() == count


@pytest.mark.slow
def test_on_macos_faiss_is_loaded_for_one_thread_and_the_environment_is_restored(tmp_path):
    (tmp_path / "faiss.py").write_text("import os\ndef omp_get_max_threads(): print(os.environ['OMP_NUM_THREADS'])")
    program = (
        "import os, kspd_retrieval._search.faiss_library as f; f._load('darwin'); print(os.environ['OMP_NUM_THREADS'])"
    )
    process = start(sys.executable, "-c", program, cwd=tmp_path, env=ENVIRONMENT | {"OMP_NUM_THREADS": "3"})
    assert finish(process)[0].split() == ["1", "3"]


@pytest.mark.parametrize("seed", range(20))
def test_a_scan_finds_what_a_full_sort_finds(seed, monkeypatch):
    monkeypatch.setattr("kspd_retrieval._search.neighbours._VALUES_IN_A_SCAN", 10_000)
    rng = np.random.default_rng(seed)
    count, k, group_count = rng.choice([1, 30, 3000]), rng.choice([1, 5, 50]), rng.choice([1, 4, 200])
    # These scores are whole numbers with no ties, so rounding cannot change their order.
    vectors = np.column_stack([rng.integers(-9, 10, (count, 3)) * 4096, rng.permutation(count)]).astype(np.float32)
    queries = np.insert(rng.integers(-9, 10, (rng.choice([1, 12]), 3)), 3, 1, axis=1).astype(np.float32)
    allowed, groups = rng.random(count) < rng.choice([0.1, 0.9]), rng.zipf(1.5, count) % 100

    (_, nearest_rows), (_, best_rows) = neighbours.scan(queries, vectors, allowed, k, groups, group_count)
    for i, order in enumerate(np.argsort(-queries @ vectors.T)):
        order = order[allowed[order]]
        firsts = np.sort(np.unique(groups[order], return_index=True)[1])
        assert nearest_rows[i].tolist() == order[:k].tolist()
        assert best_rows[i][best_rows[i] >= 0].tolist() == order[firsts][:group_count].tolist()
