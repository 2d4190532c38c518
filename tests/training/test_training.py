import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from sklearn.linear_model import Ridge
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kspd_retrieval as kr
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import Feed, View, collect
from kspd_retrieval._training import Job, load_recipe, read_splits
from kspd_retrieval._training.checkpoints import load_checkpoint
from kspd_retrieval._training.objective import Objective
from tests.photographs import TINY, write_classes

PAIRS, TRIPLET = "loss.metric.MultiSimilarityLoss", "loss.metric.TripletMarginLoss"


@pytest.fixture
def trained(photos):
    """Trains with no folder, and returns the model and the history."""

    def train(settings):
        recipe = load_recipe("cpu", TINY | {"data.root": photos, "train.refit": False} | settings)
        job = Job(recipe, read_splits(recipe), Processes.single("cpu"))
        return job.model, job.run()

    return train


def weights(run):
    return load_file(run / "model/model.safetensors")


def test_a_run_holds_its_recipe_metrics_checkpoints_and_best_model(run, photos):
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics == kr.evaluate(run, photos) == kr.evaluate(run, photos / "test", gallery=photos / "train")
    assert metrics["recall@1"] == 1
    assert load_recipe(run / "recipe.toml").train.epochs == 2
    assert kr.load_model(run).classes == ["class0", "class1", "class2", "class3"]
    best, history = (
        load_checkpoint(run / "checkpoints/best.safetensors"),
        load_checkpoint(run / "checkpoints/last.safetensors").progress.history,
    )
    assert best.progress.best == max(row["val top1"] for row in history)
    assert torch.equal(best.weights["model.classifier.weight"], weights(run)["classifier.weight"])


def test_stage_one_trains_the_head_and_stage_two_the_last_stages_and_the_pool(trained):
    states = [trained({"train.head_epochs": a, "train.epochs": b})[0].state_dict() for a, b in ((0, 0), (1, 0), (1, 1))]
    first, second = ({k for k in a if not torch.equal(a[k], b[k])} for a, b in (states[:2], states[1:]))
    assert {key.split(".")[0] for key in first} == {"neck", "classifier"}
    assert {key.split(".")[2] for key in second if key.startswith("backbone")} == {"layer3", "layer4"}
    assert {"global_pool.log_theta", "global_pool.raw_alpha"} <= second
    assert not any("running" in key for key in second)


def test_on_the_whole_descriptor_the_classifier_starts_as_a_ridge_regression(trained, photos):
    model, _ = trained({"model.embed_dim": 0, "data.augment": "none", "train.head_epochs": 0, "train.epochs": 0})
    paths = sorted((photos / "train").glob("*/*.jpg"))
    (x,) = collect(Feed(model, Processes.single("cpu")).embed([View(path) for path in paths])).tensors
    targets = torch.eye(4)[[model.classes.index(path.parent.name) for path in paths]]
    expected = Ridge(alpha=0.3, fit_intercept=False).fit(x, 8 * targets).predict(x)
    torch.testing.assert_close(model.classify(x), torch.from_numpy(expected).float(), atol=1e-2, rtol=0)


def test_stage_three_fits_the_head_to_the_backbone_as_it_now_is(trained, photos):
    settings = {"train.lr": 1e-2, "data.augment": "none"}
    (stale, _), (refitted, history) = (trained(settings | {"train.refit": refit}) for refit in (False, True))
    assert [row["stage"] for row in history] == [1, 1, 2, 2, 3]
    torch.testing.assert_close(refitted.backbone.state_dict(), stale.backbone.state_dict(), atol=0, rtol=0)

    def off_centre(model):
        views = [View(path) for path in (photos / "train").glob("*/*.jpg")]
        (descriptors,) = collect(Feed(model, Processes.single("cpu")).describe(views)).tensors
        return model.neck.sketch(descriptors).mean(0).norm()

    assert off_centre(refitted) < off_centre(stale) / 2


@pytest.mark.parametrize(
    "settings",
    [{"train.cache": False}, {"train.grad_checkpointing": True}, {"train.cache": False, "train.trained_stages": 0}],
    ids=str,
)
def test_caching_and_checkpointing_change_no_result(trained, settings):
    base = {"train.optimizer": "sgd", "train.trained_stages": settings.get("train.trained_stages", 2)}
    losses = [[row["loss"] for row in trained(base | changes)[1]] for changes in ({}, settings)]
    assert losses[0] == pytest.approx(losses[1], rel=2e-3)


@pytest.mark.parametrize(
    ("settings", "term"),
    [
        ({"loss.metric.ProxyAnchorLoss.weight": 0.5}, "ProxyAnchorLoss"),
        ({"loss.metric.ArcFaceLoss.options.margin": 10, "train.precision": "bf16"}, "ArcFaceLoss"),
        (
            {f"{TRIPLET}.miner": "BatchHardMiner", f"{TRIPLET}.options.margin": 1.5, "data.augment": "crop"},
            "TripletMarginLoss",
        ),
        *(
            ({"loss.metric.ContrastiveLoss.distance": d, "loss.softmax": 0, f"{PAIRS}.weight": 0}, "ContrastiveLoss")
            for d in ("mmd", "emd")
        ),
        *(
            ({"model.horde": {"dim": 32, "order": 3, "projections": p}}, "horde")
            for p in ("fixed", "trained", "cascade")
        ),
    ],
    ids=str,
)
def test_each_kind_of_loss_falls(trained, settings, term):
    history = trained(
        settings
        | {"train.head_epochs": 0, "train.epochs": 6, "train.lr": 1e-3, "train.neck_lr": 1e-3, "train.batch_size": 16}
    )[1]
    assert history[-1][term] < history[0][term]


def test_joined_horde_embeds_every_order(trained, tmp_path):
    model, _ = trained({"model.horde": {"dim": 32, "order": 3, "joined": True}, "train.epochs": 1})
    kr.save_model(model, tmp_path / "model")
    embeddings = kr.load_model(tmp_path / "model").embed(torch.randn(2, 3, 64, 64))
    torch.testing.assert_close(embeddings.view(2, 3, 16).norm(dim=2), torch.full((2, 3), 3**-0.5))


def test_a_catalogue_of_tiny_classes_trains_with_no_classifier(tmp_path):
    write_classes(tmp_path / "data", 12, 1)
    with pytest.raises(kr.KSPDError, match="No class has two images"):
        kr.train("cpu", TINY | {"data.root": tmp_path / "data"}, out=tmp_path / "run")
    write_classes(tmp_path / "data", 4, 5)
    settings = {"data.root": tmp_path / "data", "loss.softmax": 0, "data.val_fraction": 0.3}
    assert "top1" not in kr.train("cpu", TINY | settings, out=tmp_path / "run")
    assert not any(key.startswith("classifier") for key in weights(tmp_path / "run"))


def test_the_svm_pipeline_gives_an_ordinary_model(photos, tmp_path):
    settings = TINY | {"data.root": photos, "model.embed_dim": 4096}
    assert kr.train("kspd-vgg", settings, out=tmp_path / "run")["top1"] > 0.9
    assert kr.Index.build(tmp_path / "index", photos, tmp_path / "run").info()["dim"] == 12


def at_step(monkeypatch, step, action):
    forward, calls = Objective.forward, iter(range(1, 1000))
    monkeypatch.setattr(
        Objective, "forward", lambda *args: action(forward(*args)) if next(calls) == step else forward(*args)
    )


@pytest.mark.parametrize("step", [2, 8, 11])
def test_sigterm_saves_and_resuming_ends_bit_for_bit_the_same(step, photos, tmp_path, monkeypatch):
    settings = TINY | {"data.root": photos, "data.augment": "crop", f"{PAIRS}.memory": 20}
    kr.train("cpu", settings, out=tmp_path / "straight")
    at_step(monkeypatch, step, lambda terms: signal.raise_signal(signal.SIGTERM) or terms)
    with pytest.raises(SystemExit, match="143"):
        kr.train("cpu", settings, out=tmp_path / "stopped")
    with pytest.raises(kr.KSPDError, match=r"train\.lr was 0\.0001 and is now 0\.5"):
        kr.train("cpu", settings | {"train.lr": 0.5}, out=tmp_path / "stopped", resume=True)
    kr.train("cpu", settings, out=tmp_path / "stopped", resume=True)
    last = [load_checkpoint(tmp_path / name / "checkpoints/last.safetensors") for name in ("straight", "stopped")]
    torch.testing.assert_close(last[0].weights, last[1].weights, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["lamb", "adan"])
def test_an_optimizer_that_counts_steps_in_its_groups_resumes_exactly(name, photos, tmp_path, monkeypatch):
    settings = TINY | {"data.root": photos, "train.optimizer": name, "train.epochs": 0, "data.val_fraction": 0}
    kr.train("cpu", settings, out=tmp_path / "straight")
    at_step(monkeypatch, 3, lambda terms: signal.raise_signal(signal.SIGTERM) or terms)
    with pytest.raises(SystemExit, match="143"):
        kr.train("cpu", settings, out=tmp_path / "stopped")
    kr.train("cpu", settings, out=tmp_path / "stopped", resume=True)
    torch.testing.assert_close(weights(tmp_path / "straight"), weights(tmp_path / "stopped"), atol=0, rtol=0)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(photos, tmp_path, monkeypatch):
    at_step(monkeypatch, 6, lambda terms: {name: value * torch.nan for name, value in terms.items()})
    with pytest.raises(kr.KSPDError, match="not finite in epoch 2 of stage 1"):
        kr.train("cpu", TINY | {"data.root": photos}, out=tmp_path / "run")
    assert len(load_checkpoint(tmp_path / "run/checkpoints/last.safetensors").progress.history) == 1


def test_damaged_images_are_named_first_and_counted_and_changed_data_is_no_resume(photos, tmp_path, caplog):
    data = shutil.copytree(photos, tmp_path / "data")
    (data / "test/class0/0.jpg").write_text("no image")
    (data / "train/class0/0.jpg").write_text("no image")
    settings = TINY | {"data.root": data, "train.trackers": ["tensorboard"]}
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


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.root": "nowhere"}, "does not exist"),
        ({"model.backbone": "resnet81"}, "Unknown backbone"),
        ({"loss.metric.TripletMarginLos.weight": 1}, "Did you mean 'TripletMarginLoss'"),
        ({f"{PAIRS}.miner": "Nothing"}, "Unknown miner"),
        ({f"{PAIRS}.options.gamma": 1}, "alpha, beta, base"),
        ({"model.pool": "maclaurin", "model.pool_options.dim": 10**8}, "Lower its option"),
        ({"train.optimizer": "adamx"}, "Unknown optimizer"),
        ({"train.optimizer": "adahessian"}, "Unknown optimizer"),
        ({"loss.metric.MultiSimilarity.weight": 0}, "Did you mean 'MultiSimilarityLoss'"),
        ({f"{TRIPLET}.options.margin": "0,2"}, "options are numbers"),
        ({f"{PAIRS}.options.distance": "CosineSimilarity"}, "its key `distance`"),
        ({"model.horde.joined": "no"}, "true or false"),
        ({"model.horde.embed_dim": 8}, "Unknown option of HORDE"),
        ({"model.pool_options.in_channels": 8}, "Unknown option of the kspd pool"),
        ({"loss.softmax": 0, f"{PAIRS}.weight": 0}, "weight 0"),
        ({"train.per_class": 1}, "needs pairs"),
    ],
    ids=str,
)
def test_a_mistake_is_refused_before_anything_is_written(settings, message, photos, tmp_path):
    with pytest.raises(kr.KSPDError, match=message):
        kr.train("cpu", TINY | {"data.root": photos} | settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_used_folder_is_left_alone(run, photos):
    with pytest.raises(kr.KSPDError, match="--resume"):
        kr.train("cpu", TINY | {"data.root": photos}, out=run)
