"""A checkpoint moves between versions 2 and 3 of pytorch-metric-learning.

KSPD_OTHER_PYTHON names an interpreter that has this package and the other version. `.ci/run` makes one.
"""

import os
import signal
from importlib.metadata import version

import pytest

import kspd_retrieval as kr
from kspd_retrieval._training.checkpoints import load_checkpoint
from tests.launching import finish, start
from tests.photographs import TINY

OTHER = os.environ.get("KSPD_OTHER_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not OTHER, reason="KSPD_OTHER_PYTHON is not set")]

# With as many values as classes, proxies that are loaded the wrong way round still have the right shape.
LOSSES = {f"loss.metric.{name}Loss.weight": 0.1 for name in ("ArcFace", "ProxyAnchor", "SoftTriple", "Margin")}
LOSSES["loss.metric.ArcFaceLoss.options.margin"] = 20  # The versions take it in different units.
SETTINGS = TINY | LOSSES | {"model.embed_dim": 4, "loss.metric.MultiSimilarityLoss.memory": 20, "train.head_lr": 0.03}


def losses(run):
    history = load_checkpoint(run / "checkpoints/last.safetensors").progress.history
    return [row["loss"] for row in history if "loss" in row]


def test_a_run_that_one_version_began_ends_the_same_under_the_other(lookalikes, tmp_path, at_step):
    ask = "from importlib.metadata import version; print(version('pytorch-metric-learning'))"
    assert {finish(start(OTHER, "-c", ask))[0][0], version("pytorch-metric-learning")[0]} == {"2", "3"}

    settings, run = SETTINGS | {"data.root": lookalikes, "train.epochs": 4}, tmp_path / "moved"
    kr.train("cpu", settings, out=tmp_path / "straight")
    at_step(11, lambda terms: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        kr.train("cpu", settings, out=run)
    _, err = finish(start(OTHER, "-m", "kspd_retrieval", "train", run / "recipe.toml", "--out", run, "--resume"))
    assert "Going on from step 3 of fine-tuning" in err
    assert losses(run) == pytest.approx(losses(tmp_path / "straight"), rel=2e-3)
