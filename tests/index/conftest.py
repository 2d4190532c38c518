import pytest

import kspd_retrieval as kr
from tests.index.vectors import writer


@pytest.fixture(scope="session")
def write(model_folder):
    return writer(model_folder)


@pytest.fixture
def index(write, model_folder, tmp_path):
    """Images 0 to 299, in tmp_path / "index"."""
    return kr.Index.build(tmp_path / "index", write(tmp_path / "first.npz", range(300)), model_folder)
