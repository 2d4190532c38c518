import pytest

import kspd_retrieval as kr
from tests import photographs
from tests.index.vectors import around, writer


@pytest.fixture(scope="session")
def write(model_folder):
    return writer(model_folder)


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
