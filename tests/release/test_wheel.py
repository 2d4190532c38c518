"""The wheel contains every file of the package, and works outside a checkout."""

import json
import shutil
import sys

import pytest

from tests.launching import ENVIRONMENT, KSPD, finish, start
from tests.photographs import TINY, words

_SOURCES = ["kspd_retrieval", "recipes", "indexes"]


@pytest.fixture(scope="module")
def installed(repository, tmp_path_factory):
    """The folder into which a fresh wheel was installed. It is built from a copy, so no old `build/` adds files."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in _SOURCES:
        shutil.copytree(repository / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(repository / name, source)
    finish(start(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, source))
    return site


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in files}


@pytest.mark.slow
def test_the_wheel_has_every_file(installed, repository):
    expected = files_in(repository / "kspd_retrieval")
    for folder in ("recipes", "indexes"):
        expected |= {f"{folder}/{path.name}" for path in (repository / folder).glob("*.toml")}
    assert expected - files_in(installed / "kspd_retrieval") == set()


@pytest.mark.slow
def test_the_wheel_trains_indexes_and_answers(installed, photos, tmp_path):
    def call(*command):
        return finish(start(*command, cwd=tmp_path, env=ENVIRONMENT | {"PYTHONPATH": str(installed)}))[0]

    assert call(sys.executable, "-c", "import kspd_retrieval as kr; print(kr.__file__)").startswith(str(installed))
    call(*KSPD, "train", "cpu", *words(TINY), f"data.root={photos}", "--out", "run")
    call(*KSPD, "index", "build", "index", photos, "--split", "train", "--model", "run")
    answers = call(*KSPD, "index", "query", "index", photos / "test/class1/0.jpg", "--json", "--html", "results.html")
    assert json.loads(answers)[0]["label"] == "class1"
