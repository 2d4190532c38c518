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


def test_on_macos_faiss_is_loaded_for_one_thread_and_the_environment_is_restored(tmp_path):
    (tmp_path / "faiss.py").write_text("import os\ndef omp_get_max_threads(): print(os.environ['OMP_NUM_THREADS'])")
    program = (
        "import os, kspd_retrieval._search.faiss_library as f; f._load('darwin'); print(os.environ['OMP_NUM_THREADS'])"
    )
    process = start(sys.executable, "-c", program, cwd=tmp_path, env=ENVIRONMENT | {"OMP_NUM_THREADS": "3"})
    assert finish(process)[0].split() == ["1", "3"]
