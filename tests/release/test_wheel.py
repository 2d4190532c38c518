"""A wheel and a git URL each bring every file of the package, and work outside a checkout."""

import json
import shutil
import sys

import pytest

from tests.launching import ENVIRONMENT, KSPD, finish, start
from tests.photographs import TINY, words
from tests.serving import Server, jpeg

_PIP = sys.executable, "-m", "pip"
_SOURCES = ["kspd_retrieval", "recipes", "indexes"]


@pytest.fixture(scope="module")
def source(repository, tmp_path_factory):
    """A git repository of a copy of the sources, so that no old `build/` adds files."""
    source = tmp_path_factory.mktemp("source")
    for name in _SOURCES:
        shutil.copytree(repository / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(repository / name, source)
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "--message=Copy"]):
        finish(start("git", *command, cwd=source))
    return source


@pytest.fixture(scope="module", params=["a wheel", "a git URL"])
def installed(request, source, tmp_path_factory):
    """The folder into which the package was installed."""
    site, requirement = tmp_path_factory.mktemp("site"), f"kspd-retrieval @ git+file://localhost{source}"
    if request.param == "a wheel":
        finish(start(*_PIP, "wheel", "--no-deps", "--wheel-dir", source / "dist", source))
        (requirement,) = source.glob("dist/*.whl")
    finish(start(*_PIP, "install", "--no-deps", "--no-compile", "--target", site, requirement))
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
def test_the_package_trains_indexes_and_serves(installed, photos, tmp_path, monkeypatch):
    def call(*command):
        return finish(start(*command, cwd=tmp_path, env=ENVIRONMENT | {"PYTHONPATH": str(installed)}))[0]

    assert call(sys.executable, "-c", "import kspd_retrieval as kr; print(kr.__file__)").startswith(str(installed))
    launch = sys.executable, "-m", "accelerate.commands.launch", *KSPD[1:]
    call(*launch, "train", "cpu", *words(TINY), f"data.root={photos}", "--out", "run")
    call(*KSPD, "index", "build", "index", photos, "--split", "train", "--model", "run")
    answers = call(*KSPD, "index", "query", "index", photos / "test/class1/0.jpg", "--json", "--html", "results.html")
    assert json.loads(answers)[0]["label"] == "class1"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(ENVIRONMENT, "PYTHONPATH", str(installed))
    with Server("index") as server:
        assert "<html" in server.anonymous.get("/").text
        assert server.query(jpeg(1, 50)).json()["label"] == "class1"
