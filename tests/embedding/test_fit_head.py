"""`fit_head`, from a user's own model."""

import copy
import shutil

import pytest
import timm
import torch

import kspd_retrieval as kr
from tests.photographs import TINY


def model_of(**options):
    torch.manual_seed(0)
    net = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 64, 64)})
    return kr.swap_pool(net, **{"embed_dim": 16} | options)


def test_it_starts_where_the_trainer_starts(lookalikes, tmp_path):
    no_steps = {"train.head_epochs": 0, "train.epochs": 0, "data.val_fraction": 0}
    metrics = kr.train("cpu", TINY | no_steps | {"data.root": lookalikes}, out=tmp_path / "run")
    model = model_of(num_classes=4)
    model.backbone.load_state_dict(kr.load_model(tmp_path / "run").backbone.state_dict())
    assert kr.evaluate(model, lookalikes)["map@r"] < metrics["map@r"] - 0.2
    assert kr.fit_head(model, lookalikes) is model
    assert kr.evaluate(model, lookalikes) == pytest.approx(metrics, abs=0.03)


def test_it_changes_the_heads_values_and_nothing_else(lookalikes):
    model = model_of(num_classes=4).double().train()
    weights, backbone, random = (
        list(model.parameters()),
        copy.deepcopy(model.backbone.state_dict()),
        torch.get_rng_state(),
    )
    kr.fit_head(model, lookalikes)
    assert all(
        now is before and now.dtype == torch.float64 for now, before in zip(model.parameters(), weights, strict=True)
    )
    assert all(module.training for module in model.modules()) and torch.get_rng_state().equal(random)
    torch.testing.assert_close(model.backbone.state_dict(), backbone, atol=0, rtol=0)
    assert model.classes == ["class0", "class1", "class2", "class3"]


@pytest.mark.parametrize(("outputs", "expected"), [(1000, 4), (0, 0)])
def test_a_classifier_of_another_size_is_replaced_and_none_is_added(outputs, expected, photos):
    model = kr.fit_head(model_of(num_classes=outputs), photos)
    assert model.num_classes == expected
    assert kr.evaluate(model, photos).get("top1") == (1 if expected else None)


def test_it_needs_no_labels_and_never_reads_the_test_split(photos, tmp_path, caplog):
    (tmp_path / "train").mkdir()
    for number, file in enumerate(sorted(photos.glob("train/*/*"))):
        shutil.copy(file, tmp_path / f"train/{number}.jpg")
    (tmp_path / "test").mkdir()
    (tmp_path / "test/damaged.jpg").write_text("no image")
    model = model_of()
    before = model.neck.projection.weight.clone()
    assert not kr.fit_head(model, tmp_path).neck.projection.weight.equal(before)
    assert model.classes is None and "damaged" not in caplog.text
    assert kr.evaluate(model, photos)["recall@1"] == 1


@pytest.mark.parametrize(("model", "message"), [("resnet18", "load_model"), (torch.nn.Linear(1, 1), "swap_pool")])
def test_what_is_no_kspd_model_is_explained(model, message, photos):
    with pytest.raises(kr.KSPDError, match=message):
        kr.fit_head(model, photos)
