import os
import uuid
from pathlib import Path

import pytest

import kspd_retrieval as kr
from kspd_retrieval._embedding import Runner
from tests import photographs
from tests.index.vectors import around, writer
from tests.milvus import PORT_VARIABLE


@pytest.fixture(scope="session")
def write(model_folder):
    return writer(model_folder)


def pytest_generate_tests(metafunc):
    """Milvus Lite is slow, so the quick tier gives it only the tests of `test_milvus.py`."""
    if "new_place" in metafunc.fixturenames:
        stores = ["folder", "milvus" if PORT_VARIABLE in os.environ else pytest.param("milvus", marks=pytest.mark.slow)]
        metafunc.parametrize("new_place", stores, indirect=True)


@pytest.fixture
def new_place(request, tmp_path):
    """A function that returns an unused folder, or an unused address in Milvus."""
    if request.param == "folder":
        return lambda: tmp_path / uuid.uuid4().hex
    return request.getfixturevalue("milvus").new_address


@pytest.fixture
def place(new_place):
    return new_place()


@pytest.fixture
def embedded(monkeypatch):
    """The names of the files that the model is given from now on."""
    names, original = [], Runner.run

    def run(runner, views, *arguments):
        names.extend(view.source.name for view in views if isinstance(view.source, Path))
        return original(runner, views, *arguments)

    monkeypatch.setattr(Runner, "run", run)
    return names


@pytest.fixture
def index(write, model_folder, tmp_path):
    """Images 0 to 299, in tmp_path / "index"."""
    return kr.Index.build(tmp_path / "index", write(tmp_path / "first.npz", range(300)), model_folder)


@pytest.fixture
def shop(tmp_path, run):
    """A folder that holds photographs and their index."""
    photographs.write_classes(tmp_path / "shop/photos", 3, 3)
    kr.Index.build(tmp_path / "shop/index", tmp_path / "shop/photos", run)
    return tmp_path / "shop"


@pytest.fixture(scope="session")
def write_classes(write):
    """A function that writes the `.npz` of `around(classes, seed)`, in which image n is /photos/SEED/n.jpg."""

    def write_classes(file, classes, seed=0, **options):
        paths, labels = [f"/photos/{seed}/{n}.jpg" for n in range(len(classes))], [f"class{n}" for n in classes]
        return write(file, [0], embeddings=around(classes, seed, **options), paths=paths, labels=labels)

    return write_classes
