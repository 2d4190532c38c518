"""A setting that a later release adds must change no fingerprint and stop no resume. Here some are added on purpose.

interrupted/VERSION holds what that release left of a run that it stopped in stage two, the epochs' losses of the same
run left alone, and a finished comparison. Never write such a folder again.
"""

import dataclasses
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm

import kspd_retrieval as kr
from kspd_retrieval._models import fingerprint
from kspd_retrieval._models.head import Head
from kspd_retrieval._training.checkpoints import load_checkpoint
from kspd_retrieval._workflows.embed import embed
from tests.photographs import TINY, words

HERE = Path(__file__).parent
COMPARED = [*words(TINY | {"train.epochs": 0, "model.stages": 1}), "--pools", "avg", "--seeds", "1", "--json"]
ADDITIONS = {
    "_pooling/kspd.py": ("        solver: ", "        sharpness: float = 1.0,\n        solver: "),
    "_models/head.py": (
        "    horde: dict[str, Any] | None\n",
        "    horde: dict[str, Any] | None\n    tokens: int = 0\n",
    ),
    "_training/recipe.py": ("    refit: bool", "    patience: int = 7\n    refit: bool"),
}
USE = """
import sys
import kspd_retrieval as kr
from kspd_retrieval._cli import main
from kspd_retrieval._training import Recipe

model = kr.load_model("stored/run")
assert (model.head.pool_options["sharpness"], model.head.tokens, Recipe().train.patience) == (1, 0, 7)
assert len(kr.Index.open("stored/index").query("stored/photos/class0/0.jpg").matches) > 0
assert len(kr.Index.build("again", "stored/photos.npz", "stored/run")) == 8
kr.train("left/run/recipe.toml", {"data.root": "left/photos"}, out="left/run", resume=True)
main(["compare", "left/photos", "--out", "left/comparison", *sys.argv[1:]])
"""


@pytest.fixture(params=sorted(HERE.glob("interrupted/*")), ids=lambda folder: folder.name)
def left(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "left")


def test_an_interrupted_run_goes_on_as_its_release_would_have(left):
    assert load_checkpoint(left / "run/checkpoints/last.safetensors").progress.stage == 2
    kr.train(left / "run/recipe.toml", {"data.root": left / "photos"}, out=left / "run", resume=True)
    history = load_checkpoint(left / "run/checkpoints/last.safetensors").progress.history
    assert [row["stage"] for row in history] == [1, 2, 2, 2, 2, 3]
    expected = json.loads((left / "losses.json").read_text())
    assert [row["loss"] for row in history[:-1]] == pytest.approx(expected, rel=5e-3)


def test_a_run_refuses_a_recipe_that_has_changed_and_names_a_command_that_resumes_it(left, kspd):
    run, recipe = left / "run", left / "edited.toml"
    recipe.write_text((run / "recipe.toml").read_text().replace('head = "tuned"', 'head = "joined"'))
    data = f"data.root={left / 'photos'}"

    status, _, refusal = kspd("train", recipe, data, "--out", run, "--resume")
    assert status == 2
    assert "model.head was 'tuned' and is now 'joined'" in refusal

    _, *advised = shlex.split(refusal.split("`")[1])
    status, _, err = kspd(*advised, data)
    assert status == 0
    assert "Going on from" in err


def test_a_comparison_keeps_its_stored_recipe_and_says_so(left, kspd, caplog):
    results = json.loads((left / "comparison/results.json").read_text())
    _, out, _ = kspd("compare", left / "photos", "--out", left / "comparison", *COMPARED)
    assert json.loads(out) == results
    assert "keeps the settings that it began with" in caplog.text
    assert "model.head was 'tuned' and is now 'joined'" in caplog.text


def test_a_stored_comparison_refuses_another_setting(left, kspd):
    status, _, err = kspd("compare", left / "photos", "--out", left / "comparison", "model.head=joined", *COMPARED)
    assert status == 2
    assert "other settings: model.head was 'tuned' and is now 'joined'. Put them back" in err


def test_a_release_with_more_settings_opens_and_resumes_everything(left, repository, tmp_path):
    package = shutil.copytree(repository / "kspd_retrieval", tmp_path / "kspd_retrieval")
    for folder in ("recipes", "indexes"):
        shutil.copytree(repository / folder, package / folder)
    for name, (old, new) in ADDITIONS.items():
        (package / name).write_text((package / name).read_text("utf-8").replace(old, new, 1), "utf-8")
    shutil.copytree(HERE / "stored/0.1.0", tmp_path / "stored")
    results = json.loads((left / "comparison/results.json").read_text())

    done = subprocess.run([sys.executable, "-c", USE, *COMPARED], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Going on from" in done.stderr
    assert "validates" not in done.stderr and json.loads(done.stdout) == results  # Even the seconds: no trial ran.


def test_a_new_setting_counts_in_the_fingerprint_once_it_is_used():
    @dataclasses.dataclass(frozen=True)
    class LaterHead(Head):
        tokens: int = 0

    model = timm.create_model("kspd_net", backbone="test_resnet", num_classes=0, embed_dim=8)
    released, settings = fingerprint(model), dataclasses.asdict(model.head)
    model.head = LaterHead(**settings)
    assert fingerprint(model) == released
    model.head = LaterHead(**settings, tokens=1)
    assert fingerprint(model) != released


@pytest.mark.parametrize("stored", sorted(HERE.glob("stored/*")), ids=lambda folder: folder.name)
def test_a_stored_model_is_saved_in_the_current_format_with_the_same_fingerprint(stored, tmp_path):
    kr.save_model(kr.load_model(stored / "run"), tmp_path / "model")
    embed(tmp_path / "model", stored / "photos", tmp_path / "photos.npz", None, "cpu")

    config = json.loads((tmp_path / "model/config.json").read_text())
    assert config["model_args"]["format_version"] == 3
    with np.load(stored / "photos.npz") as then, np.load(tmp_path / "photos.npz") as now:
        assert now["format_version"] == 2
        assert now["fingerprint"] == then["fingerprint"]
