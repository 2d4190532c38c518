import pickle
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.data import create_transform, resolve_model_data_config

import kspd_retrieval as kr
from kspd_retrieval._data import PixelSource, View
from kspd_retrieval._data.batches import Decoder
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import Cache, Runner, cached, fit_to_classes, labelled_fit

CPU = Processes.single("cpu")
ROUNDING = 1e-3  # Another batch size rounds otherwise, and the fit to a tiny random network magnifies that.


@pytest.fixture
def runner(run):
    return Runner.of(kr.load_model(run), CPU)


@pytest.fixture
def views(photos):
    return [View(path) for path in sorted(photos.glob("train/*/*.jpg"))]


def embeddings(runner, views):
    return runner.collect(views, ["embedding"], "").tensors["embedding"]


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_the_model_gets_what_timms_own_transform_gives(crop_mode):
    overlay = {"crop_mode": crop_mode, "crop_pct": 0.8}
    model = timm.create_model("kspd_net", backbone="test_resnet", img_size=64, pretrained_cfg_overlay=overlay)
    smooth = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8)).resize((300, 200))
    ours = Runner.of(model, CPU).collect([View(smooth)], ["images"], "").tensors["images"][0]
    torch.testing.assert_close(ours, create_transform(**resolve_model_data_config(model))(smooth), atol=0.04, rtol=0)


def test_embedding_finds_a_batch_that_fits(runner, views):
    expected = embeddings(runner, views)
    runner.model.backbone.register_forward_pre_hook(lambda _, x: torch.empty(2**58 * (len(*x) > 5)).sum() * 0 + x[0])
    torch.testing.assert_close(embeddings(runner, views), expected, atol=ROUNDING, rtol=0)
    assert runner.batch_size == 3  # From 24, through 12 and 6.


def test_a_cache_gives_the_same_outputs_and_remembers_what_could_not_be_read(runner, views, tmp_path):
    views.insert(3, View(tmp_path / "missing.jpg"))
    expected = runner.collect(views, ["embedding"], "")
    from_maps = cached(runner, runner.encoder.maps, Cache(CPU), len(views))
    from_maps.source.prepare(views[::-1])
    runner.model.backbone.register_forward_pre_hook(lambda *_: pytest.fail("The backbone ran again."))
    found = from_maps.collect(views, ["embedding"], "")
    assert (found.positions, found.problems) == (expected.positions, expected.problems)
    assert 3 not in found.positions
    torch.testing.assert_close(found.tensors, expected.tensors, atol=ROUNDING, rtol=0)


def test_a_cache_that_fits_on_no_disk_is_done_without(runner, caplog):
    assert cached(runner, ["descriptor"], Cache(CPU), views=10**15) is runner
    assert "TMPDIR" in caplog.text


def test_a_fit_past_its_sample_gives_every_class_its_row(runner, views, monkeypatch):
    monkeypatch.setattr(labelled_fit, "MAX_SAMPLE", 8)
    targets = np.arange(24) // 6
    runner.model.classifier.weight.data.zero_()
    fit_to_classes(runner, views, targets, whitening=4)
    assert runner.collect(views, ["predicted"], "").tensors["predicted"].tolist() == targets.tolist()


def test_a_decoder_can_be_sent_to_another_process(runner, views):
    decoder = Decoder(runner.preprocessing)
    assert pickle.loads(pickle.dumps(decoder))(views).tensors["pixels"].equal(decoder(views).tensors["pixels"])


def test_workers_are_chosen_for_a_long_stream_of_files_to_a_gpu(runner, views, monkeypatch):
    def workers(device="cuda", cores=8, count=4096, free=10**9, view=views[0], asked=None):
        monkeypatch.setattr("kspd_retrieval._data.batches.worker_count", lambda: cores)
        monkeypatch.setattr("kspd_retrieval._data.batches._SHARED_MEMORY", views[0].source.parent)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": free}))
        source = PixelSource(runner.preprocessing, Processes(torch.device(device)), asked)
        return source.workers_for([[view] * 64] * (count // 64))

    assert (workers(), workers(device="cpu", asked=2)) == (7, 2)
    threads = [{"device": "cpu"}, {"cores": 3}, {"count": 4032}, {"free": 10**6}, {"view": View(b"")}, {"asked": 0}]
    assert [workers(**case) for case in threads] == [0] * len(threads)
