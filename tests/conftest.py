import gc
import os
from pathlib import Path

import pytest
import timm
import torch

import kspd_retrieval as kr
from kspd_retrieval._cli import main
from kspd_retrieval._reports import plots
from tests.milvus import PORT_VARIABLE, Milvus, MilvusLite
from tests.photographs import TINY, write_classes, write_lookalikes

# The plots of `report.html` and `compare.html`.
_PLOTS = {name: getattr(plots, name) for name in ("curves", "scatter", "intervals")}


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all that torch and the other libraries have imported.


@pytest.fixture(scope="session", autouse=True)
def _no_plots():
    """A run's plots take as long as a tiny run's training, so only a test that uses `drawn_plots` gets them."""
    with pytest.MonkeyPatch.context() as patch:
        for name in _PLOTS:
            patch.setattr(plots, name, lambda *_, **__: "data:,")
        yield


@pytest.fixture
def drawn_plots(monkeypatch):
    for name, draw in _PLOTS.items():
        monkeypatch.setattr(plots, name, draw)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("KSPD_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Four classes, with six training and three test images each. Tests that change them make a copy."""
    root = tmp_path_factory.mktemp("photos")
    write_classes(root / "train", 4, 6)
    write_classes(root / "test", 4, 3, seed=1)
    return root


@pytest.fixture(scope="session")
def lookalikes(tmp_path_factory):
    """Four classes that an untrained model cannot tell apart, with eight training and ten test images each."""
    root = tmp_path_factory.mktemp("lookalikes")
    write_lookalikes(root / "train", 8)
    write_lookalikes(root / "test", 10, seed=1)
    return root


@pytest.fixture(scope="session")
def run(photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "tiny"
    kr.train("cpu", TINY | {"data.root": photos, "data.val_fraction": 0.3}, out=out)
    return out


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """An untrained model of 16 values, which embeds in a moment."""
    torch.manual_seed(0)
    model = timm.create_model("kspd_net", backbone="test_resnet", pool="avg", embed_dim=16, num_classes=0, img_size=32)
    folder = tmp_path_factory.mktemp("models") / "small"
    kr.save_model(model, folder)
    return folder


@pytest.fixture(scope="session")
def pretrained():
    try:
        return kr.load_model("resnet18")
    except kr.KSPDError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def milvus(tmp_path_factory):
    """Milvus Lite, or the Standalone that `python -m tests.milvus` has started."""
    if port := os.environ.get(PORT_VARIABLE):
        yield Milvus(int(port))
    else:
        with MilvusLite(tmp_path_factory.mktemp("milvus")) as server:
            yield server


@pytest.fixture
def kspd(capsys):
    """Runs the command in this process, and returns its exit status, stdout and stderr."""

    def call(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[1]
