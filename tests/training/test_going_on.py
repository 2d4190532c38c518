"""`kspd train --from`, and what the trackers get."""

import json
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kspd_retrieval as kr
from kspd_retrieval._files import digest_of
from kspd_retrieval._recognition import HeldOut
from tests.photographs import write_classes

STEPS = {"train.batch_size": 8, "train.precision": "fp32", "train.head_epochs": 0, "train.epochs": 1}


@pytest.fixture(scope="module")
def more(photos, tmp_path_factory):
    """The run's four classes, and two more."""
    root = tmp_path_factory.mktemp("more")
    write_classes(root, 6, 6)
    return shutil.copytree(photos / "train", root, dirs_exist_ok=True)


def test_a_run_keeps_the_backbone_and_learns_new_classes(run, more, kspd, tmp_path):
    settings = f"data.root={more}", "train.epochs=0"
    status, _, err = kspd("train", "default", *settings, "--from", run, "--out", tmp_path / "run")
    assert status == 0, err
    first, second = kr.load_model(run), kr.load_model(tmp_path / "run")
    torch.testing.assert_close(second.backbone.state_dict(), first.backbone.state_dict())
    assert (second.head, len(second.classes)) == (first.head, 6)
    assert kr.evaluate(second, more)["top1"] > 0.9
    again = kspd("train", tmp_path / "run/recipe.toml", "--out", tmp_path / "run", "--resume")
    assert "has finished" in again[2]


def test_it_validates_on_no_image_that_the_first_run_learned(run, more, tmp_path):
    kr.train("cpu", STEPS | {"train.seed": 5, "data.val_fraction": 0.3}, data=more, out=tmp_path, start_from=run)
    first, second = (set(HeldOut.parse(kr.load_model(each).held_out).evidence.digests) for each in (run, tmp_path))
    old_classes = {digest_of(file) for file in more.glob("class[0-3]/*")}
    assert second & old_classes == first
    assert second - old_classes


def test_an_index_is_a_start(model_folder, photos, more, tmp_path):
    kr.Index.build(tmp_path / "index", photos / "train", model_folder).close()
    kr.train("cpu", STEPS, data=more, out=tmp_path / "run", start_from=tmp_path / "index")
    assert kr.load_model(tmp_path / "run").head.pool == "avg"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.embed_dim=7", "--from", "{run}"], "Leave it out"),
        (["--from", "resnet18"], "model.backbone"),
        (["model.backbone=local-dir:{run}/model"], "--from"),
        (["model.backbone={run}"], "--from"),
    ],
)
def test_a_wrong_start_names_the_right_one(settings, message, run, more, kspd, tmp_path):
    words = [word.format(run=run) for word in settings]
    status, _, err = kspd("train", "cpu", f"data.root={more}", *words, "--out", tmp_path / "run")
    assert status == 2
    assert message in err


def test_a_tracker_gets_every_step_and_the_final_figures(run, more, tmp_path):
    settings = STEPS | {"train.head_epochs": 1, "train.epochs": 2, "train.trackers": "tensorboard", "train.lr": 0.002}
    kr.train("cpu", settings, data=more, out=tmp_path, start_from=run)
    events = EventAccumulator(str(tmp_path / "kspd")).Reload()
    losses, rates, epochs = (events.Scalars(name) for name in ("step loss", "lr", "loss"))
    steps = epochs[0].step
    assert [event.step for event in losses] == list(range(1, 3 * steps + 1))
    assert epochs[-1].value == pytest.approx(sum(event.value for event in losses[-steps:]) / steps)
    assert 0.002 >= rates[steps].value > rates[-1].value > 0
    assert events.Scalars("final top1")[0].value == pytest.approx(
        json.loads((tmp_path / "metrics.json").read_text())["top1"]
    )
