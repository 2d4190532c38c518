import json
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file
from sklearn.linear_model import Ridge

import kspd_retrieval as kr
from kspd_retrieval._data import View
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import Runner
from kspd_retrieval._search import measure
from kspd_retrieval._training import load_recipe
from kspd_retrieval._training.checkpoints import load_checkpoint
from tests.photographs import TINY, write_classes

PAIRS, TRIPLET = "loss.metric.MultiSimilarityLoss", "loss.metric.TripletMarginLoss"


def encoded(model, paths, name):
    return Runner.of(model, Processes.single("cpu")).collect([View(path) for path in paths], [name], "").tensors[name]


def figures(job):
    return measure(job.runner, job.splits.test, job.splits.train).metrics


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


def test_random_weights_fail_the_fit_learns_and_the_gradient_steps_learn_more(job_of):
    job = job_of({"train.epochs": 8, "train.lr": 3e-3, "train.trained_stages": "all"})
    untrained = figures(job)
    assert untrained["top1"] < 0.5 and untrained["map@r"] < 0.5
    start, *descents = job.phases()
    job.run_phases([start])
    fitted = figures(job)
    assert fitted["top1"] > 0.85 and fitted["map@r"] > 0.85
    job.run_phases(descents)
    assert figures(job)["map@r"] > max(0.97, fitted["map@r"])


def test_the_model_is_that_of_the_best_epoch_and_not_the_last(lookalikes, tmp_path):
    ruinous = {"train.lr": 0.3, "train.trained_stages": "all", "train.refit": False, "data.val_fraction": 0.4}
    metrics = kr.train("cpu", TINY | ruinous | {"data.root": lookalikes}, out=tmp_path)
    best, last = (load_checkpoint(tmp_path / f"checkpoints/{name}.safetensors") for name in ("best", "last"))
    assert best.progress.stage == 1 and last.progress.history[-1]["val top1"] < best.progress.best - 0.2
    kept = {f"model.{name}": value for name, value in weights(tmp_path).items()}
    torch.testing.assert_close(kept, {name: best.weights[name] for name in kept}, atol=0, rtol=0)
    assert metrics["top1"] > 0.7


def test_the_first_fit_is_kept_where_every_epoch_is_worse(lookalikes, tmp_path, capsys):
    ruinous = {"train.neck_lr": 10.0, "train.head_lr": 0.0, "train.epochs": 0, "data.val_fraction": 0.4}
    assert kr.train("cpu", TINY | ruinous | {"data.root": lookalikes}, out=tmp_path)["top1"] > 0.7
    assert "Keeping the first fit" in capsys.readouterr().err


def test_a_transformer_trains_its_last_blocks(trained):
    settings = {"model.backbone": "test_vit", "train.lr": 1e-3, "train.head_epochs": 0}
    (start, _), (model, history) = (trained(settings | {"train.epochs": epochs}) for epochs in (0, 4))
    before = start.backbone.net.state_dict()
    changed = [name for name, value in model.backbone.net.state_dict().items() if not value.equal(before[name])]
    assert {name.split(".")[1] for name in changed if name.startswith("blocks")} == {"4", "5"}
    assert not {"cls_token", "pos_embed", "patch_embed.proj.weight"} & set(changed)
    assert history[-1]["loss"] < history[0]["loss"]


def test_a_partly_frozen_transformer_is_cached_and_trains_as_without(job_of):
    losses, calls = [], []
    for cache in (True, False):
        settings = {"model.backbone": "test_vit", "train.trained_stages": 3, "model.pool_options.reduce_to": 16}
        job, images = job_of(settings | {"train.cache": cache}), []
        job.model.backbone.net.blocks[0].register_forward_pre_hook(lambda _, x, to=images: to.append(len(*x)))
        losses.append([row["loss"] for row in job.run()])
        calls.append(sum(images))
    assert calls[0] <= 65 < calls[1] / 2  # Each image and its mirror image once, and a blank to measure with.
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


@pytest.mark.parametrize(("cache", "passes"), [(True, 1), (False, 7)])
def test_with_the_cache_the_frozen_layers_see_each_view_once(cache, passes, job_of):
    job, seen = job_of({"train.cache": cache, "data.augment": "none", "train.refit": True}), Counter()
    phases = job.phases()
    first_layer = next(job.model.backbone.net.children())
    first_layer.register_forward_pre_hook(lambda _, inputs: seen.update(x.numpy().tobytes() for x in inputs[0]))
    job.run_phases(phases)
    assert len(seen) == 32
    assert set(seen.values()) == {passes}  # Uncached: the pools' start, two fits, and four epochs.


def test_stage_one_trains_the_head_and_stage_two_the_last_stages_and_the_pool(trained):
    states = [trained({"train.head_epochs": a, "train.epochs": b})[0].state_dict() for a, b in ((0, 0), (1, 0), (1, 1))]
    first, second = ({k for k in a if not torch.equal(a[k], b[k])} for a, b in (states[:2], states[1:]))
    assert {key.split(".")[0] for key in first} == {"neck", "classifier"}
    assert {key.split(".")[2] for key in second if key.startswith("backbone")} == {"layer3", "layer4"}
    assert {"global_pool.log_theta", "global_pool.raw_alpha"} <= second
    assert not any("running" in key for key in second)


def test_on_the_whole_descriptor_the_classifier_starts_as_a_ridge_regression(trained, lookalikes):
    model, _ = trained({"model.embed_dim": 0, "data.augment": "none", "train.head_epochs": 0, "train.epochs": 0})
    paths = sorted((lookalikes / "train").glob("*/*.png"))
    x = encoded(model, paths, "embedding")
    targets = torch.eye(4)[[model.classes.index(path.parent.name) for path in paths]]
    expected = Ridge(alpha=0.3, fit_intercept=False).fit(x, 8 * targets).predict(x)
    torch.testing.assert_close(model.classify(x), torch.from_numpy(expected).float(), atol=1e-2, rtol=0)


def test_stage_three_fits_the_head_to_the_backbone_as_it_now_is(trained, lookalikes):
    settings = {"train.lr": 1e-2, "data.augment": "none"}
    (stale, _), (refitted, history) = (trained(settings | {"train.refit": refit}) for refit in (False, True))
    assert [row["stage"] for row in history] == [1, 1, 2, 2, 3]
    torch.testing.assert_close(refitted.backbone.state_dict(), stale.backbone.state_dict(), atol=0, rtol=0)

    def off_centre(model):
        descriptors = encoded(model, (lookalikes / "train").glob("*/*.png"), "descriptor")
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


def test_joined_horde_embeds_every_order(trained, tmp_path):
    model, _ = trained({"model.horde": {"dim": 32, "order": 3, "joined": True}, "train.epochs": 1})
    kr.save_model(model, tmp_path / "model")
    embeddings = kr.load_model(tmp_path / "model").embed(torch.randn(2, 3, 64, 64))
    torch.testing.assert_close(embeddings.view(2, 3, 16).norm(dim=2), torch.full((2, 3), 3**-0.5))


def test_a_catalogue_of_tiny_classes_trains_with_no_classifier(drawn_plots, tmp_path):
    write_classes(tmp_path / "data", 12, 1)
    write_classes(tmp_path / "data", 4, 5)
    settings = {"data.root": tmp_path / "data", "loss.softmax": 0, "data.val_fraction": 0.3, "data.views": 2}
    assert "top1" not in kr.train("cpu", TINY | settings, out=tmp_path / "run")
    assert not any(key.startswith("classifier") for key in weights(tmp_path / "run"))


def test_the_svm_pipeline_gives_an_ordinary_model(photos, drawn_plots, tmp_path):
    settings = TINY | {"data.root": photos, "model.embed_dim": 4096}
    assert kr.train("kspd-vgg", settings, out=tmp_path / "run")["top1"] > 0.9
    assert kr.Index.build(tmp_path / "index", photos, tmp_path / "run").info()["dim"] == 12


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
        ({"loss.metric.ArcFaceLoss.memory": 20}, "takes no memory"),
        ({"train.micro_batch_size": 0}, "micro_batch_size is 0"),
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
