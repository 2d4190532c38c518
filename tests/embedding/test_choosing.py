"""The choice of layers, focus and shares, on vectors and pictures whose best choice is known."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.linear_model import Ridge

import kspd_retrieval as kr
from kspd_retrieval._data import View, read_data
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import Freedom, MapCaches, Runner, initialize_pools
from kspd_retrieval._embedding.choosing import _candidates, best_shares
from kspd_retrieval._embedding.focusing import FocusLearner
from kspd_retrieval._embedding.scoring import Judge, left_out_margins, new_class_precisions, sample_to_score
from kspd_retrieval._embedding.survey import Part, Survey
from kspd_retrieval._models import LearnedFocus
from kspd_retrieval._models.backbone import Backbone
from kspd_retrieval._pooling import unit
from kspd_retrieval._training.checkpoints import load_checkpoint
from tests.photographs import SHELF, TINY_KSPD, words, write_shelves

TARGETS = torch.arange(240) % 12
ALONE = torch.arange(240)
CPU = Processes.single("cpu")


def part(signal):
    return unit(signal * torch.randn(12, 100)[TARGETS] + torch.randn(240, 100)).double()


def shares(signals, stages, unseen):
    grams = [x @ x.T for x in map(part, signals)]
    return best_shares(grams, stages, Judge(TARGETS.numpy(), ALONE.numpy(), unseen))


@pytest.mark.parametrize("unseen", [False, True])
def test_the_part_that_knows_the_classes_gets_the_share(unseen):
    assert shares([0, 0.3], 2, unseen)[1] >= 0.75
    assert shares([0.3, 0], 2, unseen)[0] == 0.75
    assert shares([0, 0, 0.3], 2, unseen)[2] >= 0.75
    assert shares([0.3, 0], 1, unseen) == [0.75, 0.25]


@pytest.mark.parametrize("unseen", [False, True])
def test_equally_good_parts_keep_even_shares(unseen):
    assert shares([0.3, 0.3], 2, unseen) == [0.5, 0.5]


def test_the_margins_are_those_of_regressions_that_left_the_scene_out():
    x, targets, scenes = part(0.3)[:36], TARGETS[:36], torch.arange(36) // 5
    margins = []
    for i, target in enumerate(targets):
        others = scenes != scenes[i]
        scores = Ridge(0.3, fit_intercept=False).fit(x[others], np.eye(12)[targets[others]]).predict(x[[i]])[0]
        margins.append(scores[target] - np.delete(scores, target).max())
    expected = np.tanh(4 * np.array(margins) / np.std(margins, ddof=1))
    np.testing.assert_allclose(left_out_margins(x @ x.T, targets, scenes), expected, atol=1e-5)


def test_new_classes_are_searched_by_cosine_when_nothing_is_whitened():
    x, expected = part(0.3), []
    for i, target in enumerate(TARGETS):
        others = (target % 2 == TARGETS % 2) & (torch.arange(240) != i)
        hits = (TARGETS[others][(x[others] @ x[i]).argsort(descending=True)] == target)[:19].tolist()
        expected.append(sum(sum(hits[: rank + 1]) / (rank + 1) for rank in range(19) if hits[rank]) / 19)
    np.testing.assert_allclose(new_class_precisions(x @ x.T, TARGETS, ALONE, 0), expected, atol=5e-3)


def test_among_thousands_of_classes_the_sample_has_whole_ones():
    targets = np.concatenate([np.arange(9000) // 3, np.arange(3000, 4000)])
    chosen = sample_to_score(targets)
    assert chosen.max() < 9000
    assert np.bincount(np.bincount(targets[chosen]))[3] == 1024 // 3


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("resnet10t", [(3, 4), (3, 4), (2, 3)]),
        ("vgg11", [(3, 4), (3, 4), (2, 3)]),
        ("convnext_atto", [(2, 3), (2, 3), (1, 2)]),
        ("vit_tiny_patch16_224", [(10, 11), (5, 8), (8, 11)]),
    ],
)
def test_the_candidates_of_each_family_and_the_layer_that_guides_their_focus(name, layers):
    args = {"backbone_args": {"mlp_ratio": 0.01}} if name == "vgg11" else {}
    usual = timm.create_model("kspd_net", backbone=name, head="joined", pool="avg", img_size=32, **args)
    candidates, guide = _candidates(usual, Freedom(layers=True, focus=True))
    assert [candidate.layers for candidate in candidates] == layers
    assert _candidates(usual, Freedom(layers=True, focus=True, stages=1))[0][-1].layers == (guide,)
    for candidate in candidates[1:]:
        settings = {"head": "joined", "pool": "avg", "img_size": 32} | candidate.settings | args
        built = timm.create_model("kspd_net", backbone=name, **settings)
        assert built.head.layers[built.head.guide] == guide


def test_short_descriptors_can_be_judged_on_new_classes(lookalikes):
    model = timm.create_model("kspd_net", backbone="test_resnet", head="joined", pool="avg", img_size=32).eval()
    survey = Survey(Runner.of(model, CPU), [Part(4, None)], [View(next(lookalikes.glob("*/*/*")))], MapCaches().reading)
    with torch.no_grad():
        gram = survey._gram(torch.rand(1024, 64) + torch.randn(12, 64)[torch.arange(1024) % 12])
    assert Judge(np.arange(1024) % 12, np.arange(1024), unseen=True)(gram).figure > 0.9


def test_another_pool_on_a_shortened_model_keeps_to_the_layers_that_are_left():
    short = kr.swap_pool(timm.create_model("test_resnet"), layers=[2, 3])
    assert [kr.swap_pool(short, "avg", stages=stages).backbone.indices for stages in (1, 2)] == [[3], [2, 3]]
    with pytest.raises(kr.KSPDError, match="after 3 were cut off"):
        kr.swap_pool(short, "avg", layers=[4])


def test_the_focus_turns_to_an_object_that_moves_and_away_from_its_place():
    """Channel 0 marks the object, wherever it is. All other positions show the place, more strongly."""
    targets, scenes = np.arange(192) // 24, np.arange(192) // 4
    maps = torch.randn(48, 16, 1, 1)[scenes] + 0.2 * torch.randn(192, 16, 6, 6)
    maps[:, 0] = 0
    is_object = torch.rand(192, 1, 6, 6) < 0.15
    objects = 0.5 * torch.randn(8, 16, 1, 1)[targets] + 0.2 * torch.randn(192, 16, 6, 6)
    objects[:, 0] = 1
    maps = torch.where(is_object, objects, maps)

    focus = LearnedFocus(16)
    assert focus(maps)[is_object].square().mean() < 1
    focus.coefficients = FocusLearner.read(maps, [maps]).learn(targets, scenes)
    weights = focus(maps).square()
    assert weights[is_object].mean() > 5 * weights[~is_object].mean()


@pytest.mark.parametrize(("backbone", "focus"), [("test_resnet", True), ("test_resnet", False), ("test_vit", True)])
def test_each_candidate_is_scored_on_the_descriptors_that_its_model_would_give(backbone, focus, photos, monkeypatch):
    def with_fixed_signs(matrix, eigh=torch.linalg.eigh, **options):
        """Rounding decides the sign of a principal direction, and the kernel depends on it."""
        values, vectors = eigh(matrix, **options)
        largest = vectors.gather(-2, vectors.abs().argmax(-2, keepdim=True))
        return torch.return_types.linalg_eigh((values, vectors * largest.sign()))

    monkeypatch.setattr(torch.linalg, "eigh", with_fixed_signs)

    def create(**settings):
        torch.manual_seed(0)
        options = {"head": "joined", "img_size": (96, 64), "pool_options": {"reduce_to": 16}}
        return timm.create_model("kspd_net", backbone=backbone, **options, **settings).eval()

    views, usual = [View(sample.path) for sample in read_data(photos).samples], create()
    candidates, guide = _candidates(usual, Freedom(layers=True, focus=focus))
    assert len(candidates) >= 2
    parts = list({part: None for candidate in candidates for part in candidate.parts})
    coefficients = torch.randn(usual.backbone.net.feature_info[guide]["num_chs"] + 2)
    caches = MapCaches()
    with torch.no_grad():
        grams, _ = Survey(Runner.of(usual, CPU), parts, views, caches.reading).grams(guide, coefficients)

    for candidate in candidates:
        model = create(**candidate.settings)
        if model.focus:
            model.focus.coefficients.copy_(coefficients)
        runner = Runner.of(model, CPU)
        initialize_pools(runner, views)
        descriptors = runner.collect(views, ["descriptor"], "").tensors["descriptor"]
        model.neck.fit_statistics(descriptors)
        for part, x in zip(candidate.parts, model.neck.normalised(descriptors), strict=True):
            torch.testing.assert_close(grams[part].float(), x @ x.T, atol=0.02, rtol=0)

        source = caches.reading(Runner.of(create(**candidate.settings), CPU), len(views)).source
        assert set(source.cache) == set(views)
        (stored,) = source.load([views])
        torch.testing.assert_close(model.describe(stored.tensors), descriptors, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def shelves(tmp_path_factory):
    root = tmp_path_factory.mktemp("shelves")
    write_shelves(root / "train")
    write_shelves(root / "test", seed=1)
    return root


@pytest.fixture(scope="module")
def chosen(shelves, tmp_path_factory, pretrained):
    """A frozen run on the shelves, its figures, and how many images the backbone was given."""
    out, seen, original = tmp_path_factory.mktemp("chosen") / "run", [], Backbone.forward

    def forward(backbone, x):
        seen.extend(image.sum().item() for image in x if image.std((1, 2)).max() > 0.01)
        return original(backbone, x)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Backbone, "forward", forward)
        return out, kr.train("cpu", SHELF, data=shelves, out=out), len(seen)


def test_a_run_finds_the_print_among_its_neighbours_and_cuts_off_the_rest(chosen, shelves, tmp_path):
    run, figures, images_run = chosen
    model = kr.load_model(run)
    assert model.head.focus == "learned"
    assert model.head.layers[-1] == 3
    assert not any("layer4" in name for name in model.state_dict())
    usual = kr.train("cpu", SHELF | {"model.layers": [3, 4], "model.focus": True}, data=shelves, out=tmp_path / "usual")
    assert figures["top1"] >= usual["top1"] + 0.1
    assert "a learned focus" in (run / "report.html").read_text()

    train, test = (len(list(shelves.glob(f"{split}/*/*"))) for split in ("train", "test"))
    assert images_run <= 2 * train + test + 72  # Each view once, and the images of the report's plot.


def test_a_resumed_run_keeps_its_choice_and_says_it_again(chosen, shelves, tmp_path, kspd):
    run = shutil.copytree(chosen[0], tmp_path / "run")
    choice = json.loads((run / "choice.json").read_text())
    choice["settings"] |= {"layers": [2], "focus": False}
    (run / "choice.json").write_text(json.dumps(choice | {"shares": None}))
    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints")
    command = "train", "cpu", *words(SHELF), f"data.root={shelves}", "--out", run, "--resume"
    status, _, said = kspd(*command)
    assert status == 0
    assert all(name in said for name in choice["scores"])
    assert kr.load_model(run).head.layers == [2]

    (run / "choice.json").write_text("[")
    status, _, said = kspd(*command)
    assert status and "delete it to choose again" in said


@pytest.mark.slow
def test_a_bare_index_is_the_frozen_runs(chosen, shelves, tmp_path):
    bare = kr.Index.build(tmp_path / "bare", shelves, image_size=SHELF["data.image_size"])
    trained = kr.Index.build(tmp_path / "trained", shelves, chosen[0])
    assert kr.load_model(tmp_path / "bare").head == kr.load_model(chosen[0]).head
    queries = [Image.open(path).rotate(3) for path in sorted(shelves.glob("test/*/*"))[::8]]
    for ours, theirs in zip(bare.query_many(queries, 3), trained.query_many(queries, 3), strict=True):
        assert ours.label == theirs.label
        assert [match.score for match in ours.matches] == pytest.approx([m.score for m in theirs.matches], abs=0.01)
    assert bare.info()["threshold"] == pytest.approx(trained.info()["threshold"], abs=0.02)


@pytest.mark.slow
def test_a_chosen_model_is_exported_with_its_focus(chosen, tmp_path, kspd):
    import onnxruntime

    assert kspd("export", chosen[0], "--onnx", tmp_path / "model.onnx")[0] == 0
    images = torch.randn(3, 3, 96, 96)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"pixels": images.numpy()})
    with torch.no_grad():
        assert torch.cosine_similarity(torch.from_numpy(exported), kr.load_model(chosen[0]).embed(images)).min() > 0.999


@pytest.mark.parametrize("focus", [True, "learned"])
def test_fit_head_keeps_the_architecture_and_the_optimizers_weights(focus, shelves):
    model = kr.swap_pool(timm.create_model("test_resnet"), num_classes=6, focus=focus, reduce_to=16)
    model.pretrained_cfg["input_size"] = 3, 64, 64
    head, weights, start = model.head, list(model.parameters()), {k: v.clone() for k, v in model.state_dict().items()}
    kr.fit_head(model, shelves)
    assert model.head == head
    assert all(before is after for before, after in zip(weights, model.parameters(), strict=True))
    assert focus is True or not torch.equal(start["focus.coefficients"], model.focus.coefficients)


def test_fine_tuning_learns_under_a_learned_focus_and_leaves_it_as_it_is(shelves, tmp_path):
    settings = TINY_KSPD | {"model.focus": "learned", "train.head_epochs": 0, "data.val_fraction": 0}
    kr.train("cpu", settings, data=shelves, out=tmp_path / "run")
    model, choice = kr.load_model(tmp_path / "run"), json.loads((tmp_path / "run/choice.json").read_text())
    assert model.focus.coefficients.tolist() == choice["coefficients"]
    first, second, _ = load_checkpoint(tmp_path / "run/checkpoints/last.safetensors").progress.history
    assert second["loss"] < first["loss"]


def test_only_a_fit_can_choose():
    with pytest.raises(kr.KSPDError, match="Only `kspd train` and `kspd index build` can choose"):
        kr.swap_pool(timm.create_model("test_resnet"), layers="auto")
