"""A user's pool, loss and transform, with no edit to the package."""

import json
import signal
import sys

import numpy as np
import pytest
import torch
from PIL import ImageOps
from safetensors.torch import load_file
from torchvision import transforms

import kspd_retrieval as kr
from kspd_retrieval._data import Augmentation, PixelSource, Preprocessing, View
from kspd_retrieval._distributed import Processes
from kspd_retrieval._pooling.registry import _POOLS
from kspd_retrieval._training import load_recipe, parse_overrides
from tests.launching import ENVIRONMENT, KSPD, finish, start
from tests.manual.pages import blocks
from tests.photographs import TINY, TINY_KSPD, picture, words


@pytest.fixture(autouse=True)
def _own_pools(monkeypatch):
    monkeypatch.setattr(_POOLS, "_added", {})


class PeakPool(kr.Pool):
    pool_type = "peak"

    def __init__(self, in_channels, *, power=1):
        super().__init__(in_channels)
        self.power = power
        self.set_size(self.channels)

    def aggregate(self, x):
        return x.amax((2, 3)) ** self.power


def test_a_registered_pool_trains_and_its_model_needs_it(photos, tmp_path, monkeypatch):
    assert kr.register_pool(PeakPool) is PeakPool
    kr.train("cpu", TINY | {"model.pool": "peak", "model.pool_options.power": 2}, out=tmp_path / "run", data=photos)
    assert kr.load_model(tmp_path / "run").global_pool.power == 2
    monkeypatch.setattr(_POOLS, "_added", {})
    with pytest.raises(kr.KSPDError, match=r"Unknown pool 'peak'.*register_pool"):
        kr.load_model(tmp_path / "run")


def test_what_is_no_new_pool_is_refused():
    for value, message in (
        (torch.nn.Linear, "subclass of kr.Pool"),
        (kr.Pool, "needs a name"),
        (kr.KSPDPool, "built in"),
    ):
        with pytest.raises(kr.KSPDError, match=message):
            kr.register_pool(value)


def test_a_stored_model_cannot_name_code_to_import(model_folder, tmp_path, monkeypatch):
    (tmp_path / "named.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    config = json.loads((model_folder / "config.json").read_text())
    config["model_args"]["pool"] = config["global_pool"] = "named:Pool"
    for extra, message in (({}, "Unknown pool"), ({"pool_package": "named"}, "the package 'named'. Install")):
        (tmp_path / "config.json").write_text(json.dumps(config | extra))
        with pytest.raises(kr.KSPDError, match=message):
            kr.load_model(tmp_path)


@pytest.mark.slow
def test_the_manual_s_pool_from_an_installed_package_trains_saves_indexes_and_answers(photos, repository, tmp_path):
    package = tmp_path / "package"
    package.mkdir()
    for block in blocks(repository / "docs/extending.md"):
        if block.file:
            (package / block.file).write_text(block.code, encoding="utf-8")
    finish(start(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", package))
    installed = ENVIRONMENT | {"PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}:{tmp_path / 'site'}"}
    query = "index", "query", tmp_path / "index", photos / "test/class1/0.jpg", "--json"
    for command in (
        ["train", "cpu", *words(TINY), f"data.root={photos}", "model.pool=deviation", "--out", tmp_path / "run"],
        ["index", "build", tmp_path / "index", photos, "--split", "train", "--model", tmp_path / "run"],
        query,
    ):
        out, _ = finish(start(*KSPD, *command, env=installed))
    assert json.loads(out)[0]["label"] == "class1"
    assert "the package 'my-pools'. Install" in finish(start(*KSPD, *query), 2)[1]


def test_a_registered_loss_is_made_with_its_options_and_learns(trained):
    @kr.register_loss
    class PullLoss(torch.nn.Module):
        def __init__(self, num_classes, embedding_size, scale):
            super().__init__()
            self.centres, self.scale = torch.nn.Parameter(torch.zeros(num_classes, embedding_size)), scale

        def forward(self, embeddings, labels):
            return self.scale * (embeddings - self.centres[labels]).square().sum(1).mean()

    history = trained({"loss.metric.PullLoss.options.scale": 3, "train.head_lr": 0.02})[1]
    assert history[-1]["PullLoss"] < history[0]["PullLoss"] < 3


AUGMENTATIONS = {
    "RandAugment": Augmentation(auto_augment="rand-m9-n4-mstd0.5"),
    "jitter": Augmentation(color_jitter=0.4),
    "erasing": Augmentation(erasing=1),
    "own": Augmentation(transform=transforms.RandomRotation(40)),
}


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_an_augmentation_follows_its_seed_and_leaves_the_generators_alone(name):
    pixels, state = np.asarray(picture(1, 0)), torch.get_rng_state()
    first, again, other = (AUGMENTATIONS[name](pixels, seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and first.shape == pixels.shape
    assert not np.array_equal(first, other) and not np.array_equal(first, pixels)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_workers_augment_as_the_main_process_does(photos):
    batches = [[View(photos / "train/class0/0.jpg", seed=seed) for seed in range(4)]]
    every = Augmentation("rand-m9", 0.4, 0.5, transforms.RandomRotation(40))
    preprocessing, processes = Preprocessing(32, 32, 1.0, "center", "bilinear"), Processes.single("cpu")
    sources = [PixelSource(preprocessing, processes, workers, every) for workers in (0, 1)]
    assert sources[1].workers_for(batches) == 1
    assert torch.equal(*(next(source.load(batches)).tensors["pixels"] for source in sources))


def test_a_transform_shapes_the_run_and_is_needed_to_resume(photos, tmp_path, at_step):
    def train(name, **options):
        settings = TINY_KSPD | {"data.augment": "crop", "data.val_fraction": 0}
        kr.train("cpu", settings, out=tmp_path / name, data=photos, **options)
        return load_file(tmp_path / name / "model/model.safetensors")["classifier.weight"]

    transform = transforms.RandomApply([lambda image: ImageOps.invert(image)])
    straight = train("straight", transform=transform)
    assert not torch.equal(straight, train("plain"))
    at_step(8, lambda terms: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train("stopped", transform=transform)
    with pytest.raises(kr.KSPDError, match="began with a transform"):
        train("stopped", resume=True)
    assert torch.equal(straight, train("stopped", transform=transform, resume=True))


@pytest.mark.parametrize(
    ("settings", "transform", "message"),
    [
        ({"data.erasing": 0.2}, None, "data.augment=crop"),
        ({"data.augment": "crop", "data.auto_augment": "strong"}, None, "rand-m9"),
        ({"data.augment": "crop"}, transforms.ToTensor(), "Leave out ToTensor"),
    ],
)
def test_a_wrong_augmentation_is_refused_before_the_run(settings, transform, message, photos, tmp_path):
    with pytest.raises(kr.KSPDError, match=message):
        kr.train("cpu", TINY | settings, out=tmp_path / "run", data=photos, transform=transform)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("text", ["wandb", "[wandb]", '["wandb"]'])
def test_one_tracker_needs_no_list(text):
    assert load_recipe("cpu", parse_overrides([f"train.trackers={text}"])).train.trackers == ["wandb"]
