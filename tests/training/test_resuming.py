"""Stopping a run and going on, also when its files or its images have been damaged meanwhile."""

import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kspd_retrieval as kr
from kspd_retrieval._training.checkpoints import load_checkpoint
from tests.photographs import TINY_KSPD

PAIRS = "loss.metric.MultiSimilarityLoss"
UNCACHED = TINY_KSPD | {"train.cache": False, "data.val_fraction": 0}


def weights(run):
    return load_file(run / "model/model.safetensors")


def last_weights(run):
    return load_checkpoint(run / "checkpoints/last.safetensors").weights


def terminate(terms):
    signal.raise_signal(signal.SIGTERM)


def truncate(file):
    file.write_bytes(file.read_bytes()[:20])


def resume(run, settings=None):
    return kr.train(run / "recipe.toml", settings, out=run, resume=True)


@pytest.fixture
def finished(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


@pytest.fixture(scope="module")
def with_crops_and_memory(photos):
    return TINY_KSPD | {"data.root": photos, "data.augment": "crop", f"{PAIRS}.memory": 20}


@pytest.fixture(scope="module")
def uninterrupted(with_crops_and_memory, tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    kr.train("cpu", with_crops_and_memory, out=out)
    return out


@pytest.mark.parametrize("step", [2, 8, 11])
def test_sigterm_saves_and_resuming_ends_bit_for_bit_the_same(
    step, with_crops_and_memory, uninterrupted, tmp_path, at_step
):
    at_step(step, terminate)
    with pytest.raises(SystemExit, match="143"):
        kr.train("cpu", with_crops_and_memory, out=tmp_path)
    kr.train("cpu", with_crops_and_memory, out=tmp_path, resume=True)
    torch.testing.assert_close(last_weights(tmp_path), last_weights(uninterrupted), atol=0, rtol=0)


def test_another_setting_is_no_resume(finished):
    with pytest.raises(kr.KSPDError, match=r"train\.lr was 0\.0001 and is now 0\.5"):
        resume(finished, {"train.lr": 0.5})


@pytest.mark.parametrize("name", ["lamb", "adan"])
def test_an_optimizer_that_counts_steps_in_its_groups_resumes_exactly(name, photos, tmp_path, at_step):
    settings = TINY_KSPD | {"data.root": photos, "train.optimizer": name, "train.epochs": 0, "data.val_fraction": 0}
    kr.train("cpu", settings, out=tmp_path / "straight")
    at_step(3, terminate)
    with pytest.raises(SystemExit, match="143"):
        kr.train("cpu", settings, out=tmp_path / "stopped")
    kr.train("cpu", settings, out=tmp_path / "stopped", resume=True)
    torch.testing.assert_close(weights(tmp_path / "straight"), weights(tmp_path / "stopped"), atol=0, rtol=0)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(photos, tmp_path, at_step):
    at_step(6, lambda terms: {name: value * torch.nan for name, value in terms.items()})
    with pytest.raises(kr.KSPDError, match="not finite in epoch 2 of head training"):
        kr.train("cpu", TINY_KSPD | {"data.root": photos}, out=tmp_path / "run")
    assert len(load_checkpoint(tmp_path / "run/checkpoints/last.safetensors").progress.history) == 1


def test_damaged_images_are_named_first_and_counted_and_changed_data_is_no_resume(photos, tmp_path, caplog):
    data = shutil.copytree(photos, tmp_path / "data")
    (data / "test/class0/0.jpg").write_text("no image")
    (data / "train/class0/0.jpg").write_text("nor this")
    settings = TINY_KSPD | {"data.root": data, "train.trackers": ["tensorboard"]}
    assert (
        kr.train("cpu", settings, out=tmp_path / "run")["skipped"]
        == kr.evaluate(tmp_path / "run", data)["skipped"]
        == 2
    )
    assert "class0/0.jpg" in caplog.text
    assert len(EventAccumulator(str(tmp_path / "run/kspd")).Reload().Scalars("loss")) == 4
    (data / "train/class1/0.jpg").unlink()
    with pytest.raises(kr.KSPDError, match="are not those"):
        kr.train("cpu", settings, out=tmp_path / "run", resume=True)


def test_a_damaged_model_is_written_again_from_the_checkpoint(finished, run):
    truncate(finished / "model/model.safetensors")
    assert resume(finished) == json.loads((run / "metrics.json").read_text())
    torch.testing.assert_close(weights(finished), weights(run), atol=0, rtol=0)


def test_a_finished_run_is_not_trained_again_without_its_checkpoints(finished, run, capsys):
    shutil.rmtree(finished / "checkpoints")
    assert resume(finished) == json.loads((run / "metrics.json").read_text())
    assert "epoch" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["run.json", "checkpoints/best.safetensors", "checkpoints/last.safetensors"])
def test_the_advice_for_a_damaged_file_works(name, finished):
    shutil.rmtree(finished / "model")
    truncate(finished / name)
    with pytest.raises(kr.KSPDError, match=rf"{name} is damaged.* or delete it"):
        resume(finished)
    (finished / name).unlink()
    assert resume(finished)["recall@1"] == 1


def test_a_second_run_is_kept_out_of_the_folder_while_the_first_trains(photos, tmp_path, at_step):
    settings, refusals = TINY_KSPD | {"data.root": photos, "train.epochs": 0}, []

    def start_another(terms):
        with pytest.raises(kr.KSPDError, match="Another job is writing") as refusal:
            kr.train("cpu", settings, out=tmp_path, resume=True)
        refusals.append(refusal)

    at_step(2, start_another)
    kr.train("cpu", settings, out=tmp_path)
    assert len(refusals) == 1
    assert resume(tmp_path)["recall@1"] == 1


def test_an_image_that_goes_bad_stops_neither_the_run_nor_its_resume(photos, tmp_path, at_step, caplog):
    data = shutil.copytree(photos, tmp_path / "data")
    truncate(data / "train/class2/0.jpg")
    at_step(1, lambda terms: truncate(data / "train/class0/1.jpg"))
    at_step(8, terminate)
    with pytest.raises(SystemExit, match="143"):
        kr.train("cpu", UNCACHED | {"data.root": data}, out=tmp_path / "run")
    assert "class0/1.jpg" in caplog.text

    shutil.copy(photos / "train/class2/0.jpg", data / "train/class2")  # Mended, it still stays out of this run.
    metrics = resume(tmp_path / "run")
    assert (metrics["skipped"], metrics["recall@1"]) == (2, 1)


def test_a_disk_that_goes_before_the_last_fit_stops_the_run_and_loses_nothing(photos, tmp_path, at_step):
    data = shutil.copytree(photos, tmp_path / "data")
    kr.train("cpu", UNCACHED | {"data.root": data}, out=tmp_path / "straight")
    at_step(16, lambda terms: shutil.rmtree(data / "train/class0"))  # The last of four epochs of four steps.
    with pytest.raises(kr.KSPDError, match="Too many images"):
        kr.train("cpu", UNCACHED | {"data.root": data}, out=tmp_path / "run")
    resume(tmp_path / "run", {"data.root": photos})
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "straight"), atol=0, rtol=0)


def test_the_first_fit_is_saved_before_any_step(photos, tmp_path, at_step, capsys):
    at_step(1, lambda terms: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kr.train("cpu", TINY_KSPD | {"data.root": photos}, out=tmp_path)
    assert resume(tmp_path)["recall@1"] == 1
    assert "Going on from the end of the first fit" in capsys.readouterr().err


def test_running_out_of_memory_names_a_remedy_that_works(photos, tmp_path, at_step):
    at_step(8, lambda terms: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(kr.KSPDError, match=r"--resume and train\.micro_batch_size=4"):
        kr.train("cpu", TINY_KSPD | {"data.root": photos}, out=tmp_path)
    assert resume(tmp_path, {"train.micro_batch_size": 4})["recall@1"] == 1
