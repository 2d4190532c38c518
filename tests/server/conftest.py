import shutil

import pytest

import kspd_retrieval as kr
from tests.browsers import chromium
from tests.photographs import write_classes
from tests.serving import Server


@pytest.fixture(scope="session")
def built(run, tmp_path_factory):
    """An index of four classes with nine images each. The column `store` is north for the first two classes."""
    folder = tmp_path_factory.mktemp("shop")
    files = sorted(write_classes(folder / "photos", 4, 9).rglob("*.jpg"))
    rows = [f"{file},{file.parent.name},{'north' if n < 18 else 'south'}" for n, file in enumerate(files)]
    (folder / "table.csv").write_text("\n".join(["path,label,store", *rows]))
    kr.Index.build(folder / "index", folder / "table.csv", run)
    return folder / "index"


@pytest.fixture
def folder(built, tmp_path):
    """A copy to change."""
    return shutil.copytree(built, tmp_path / "index")


@pytest.fixture(scope="session")
def shared_folder(built, tmp_path_factory):
    return shutil.copytree(built, tmp_path_factory.mktemp("served") / "index")


@pytest.fixture(scope="session")
def server(shared_folder):
    """Tests leave its index as they found it."""
    with Server(shared_folder, "--max-megabytes", 1, "--max-megapixels", 1, "--max-queue", 24) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="session")
def _shop(built, tmp_path_factory):
    folder = shutil.copytree(built, tmp_path_factory.mktemp("shop") / "index")
    with Server(folder, "--keep-queries", 1, search_token="kiosk") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def shop(_shop):
    """A server whose index a test may change. Each change is undone afterwards, so that the server can be shared."""
    yield _shop
    while _shop.http.post("/v1/undo", json={}).is_success:
        pass


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running
