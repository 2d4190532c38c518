import copy
import json

import pytest
import timm
import torch
from timm.data import resolve_model_data_config
from timm.models import group_parameters

import kspd_retrieval as kr
from tests.models.backbones import slim

BACKBONES = [
    "vgg11",
    "resnet18",
    "convnext_atto",
    "efficientnet_b0",
    "vit_tiny_patch16_224",
    "swin_tiny_patch4_window7_224",
]
SMALL = {"img_size": 64, "pool_options": {"reduce_to": 24}, "embed_dim": 16}


@pytest.mark.parametrize("head", ["paper", "joined"])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_timm_contract(backbone, head, tmp_path):
    settings = SMALL | {"backbone": backbone, "backbone_args": slim(backbone), "head": head}
    model = timm.create_model("kspd_net", num_classes=5, **settings)
    x = torch.randn(3, 3, 64, 64)
    torch.nn.functional.cross_entropy(model(x), torch.arange(3)).backward()
    assert [name for name, p in model.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []

    with torch.no_grad():
        logits, embedding = model.eval()(x, return_embedding=True)
        features = model.forward_features(x)
        assert features.shape[1] == model.num_features
        torch.testing.assert_close(model.forward_head(features), logits, atol=2e-3, rtol=0)
        assert model.forward_head(features, pre_logits=True).shape == (3, model.head_hidden_size)
        torch.testing.assert_close(embedding.norm(dim=1), torch.ones(3))

        groups = group_parameters(model, model.group_matcher())
        assert len(groups) > 3
        assert "classifier.weight" in groups[max(groups)]

        kr.save_model(model.to(memory_format=torch.channels_last), tmp_path / "model", classes=list("abcde"))
        loaded = timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True).eval()
        torch.testing.assert_close(loaded(x), logits, atol=2e-3, rtol=0)
        assert loaded.classes == list("abcde")
        assert tuple(resolve_model_data_config(loaded)["input_size"]) == (3, 64, 64)

        loaded.reset_classifier(0)
        assert torch.equal(loaded(x), loaded.embed(x))


def test_the_default_is_vgg16_cut_at_conv5_3_with_a_light_neck():
    model = timm.create_model("kspd_vgg16", num_classes=200, drop_path_rate=0.0, **slim("vgg16")).eval()
    x = torch.randn(1, 3, 64, 64)
    assert model.forward_features(x).shape == (1, 512, 4, 4)
    assert model.global_pool.out_features == 131_328
    assert model.embed(x).shape == (1, 512)
    assert sum(p.numel() for p in model.parameters()) < 20e6
    assert resolve_model_data_config(model)["input_size"] == (3, 448, 448)


def test_a_wide_backbone_is_reduced_and_embed_dim_0_is_the_whole_descriptor():
    model = timm.create_model("kspd_resnet50", num_classes=0, embed_dim=0).eval()
    assert model(torch.randn(1, 3, 64, 64)).shape == (1, 131_328)


@pytest.mark.parametrize("size", [(64, 64), (75, 101)])
def test_swap_pool_keeps_the_weights_and_leaves_the_original_alone(size, tmp_path):
    original = timm.create_model("resnet18", num_classes=7, output_stride=16).eval()
    before = copy.deepcopy(original.state_dict())
    swapped = kr.swap_pool(original, "kspd", reduce_to=16, embed_dim=8)
    x = torch.randn(2, 3, *size)
    assert torch.equal(swapped.backbone(x)["last_map"], original.forward_features(x))
    assert before.keys() == original.state_dict().keys()
    assert swapped(x).shape == (2, 7)
    torch.testing.assert_close(swapped.forward_head(swapped.forward_features(x)), swapped(x), atol=1e-3, rtol=0)
    kr.save_model(swapped, tmp_path / "model")
    torch.testing.assert_close(kr.load_model(tmp_path / "model")(x), swapped(x))
    assert kr.swap_pool(swapped, "gem").global_pool.pool_type == "gem"


@pytest.mark.parametrize(("focus", "expected"), [(True, (2 + 1.5) / 4), (False, 0.5)])
def test_focus_weights_the_earlier_map_by_the_last_ones_strength(focus, expected):
    model = timm.create_model("kspd_resnet18", pool="avg", stages=2, focus=focus)
    earlier, last = torch.zeros(2, 256, 2, 4), torch.zeros(2, 512, 1, 2)
    # Strengths of 2 and 0 spread over the finer grid as 2, 1.5, 0.5 and 0. The second image is blank.
    earlier[..., :2], last[0, ..., 0] = 1, 7
    first, blank = model.describe({"earlier_map": earlier, "last_map": last.requires_grad_()})
    torch.testing.assert_close(first[:256], torch.full((256,), expected))
    assert torch.autograd.grad(blank.sum(), last)[0].isfinite().all()


def test_a_pool_drops_into_a_plain_timm_model():
    resnet = timm.create_model("resnet18")
    resnet.global_pool = kr.KSPDPool(512)
    resnet.fc = torch.nn.Linear(resnet.global_pool.out_features, 3)
    assert resnet(torch.randn(2, 3, 64, 64)).shape == (2, 3)


def test_global_pool_chooses_the_pool_or_none():
    x = torch.randn(2, 3, 64, 64)
    assert timm.create_model("kspd_resnet18", global_pool="gem").global_pool.pool_type == "gem"
    assert timm.create_model("kspd_resnet18", global_pool="", num_classes=0)(x).shape == (2, 512, 2, 2)
    model = timm.create_model("kspd_resnet18")
    model.reset_classifier(4, "avg")
    assert (model.global_pool.pool_type, model(x).shape) == ("avg", (2, 4))


def test_gradient_checkpointing_gives_the_same_gradients_on_vgg():
    model = timm.create_model("kspd_net", backbone="vgg11", num_classes=3, **SMALL, **slim("vgg11")).double()
    x, gradients = torch.randn(5, 3, 32, 32).double(), []
    for enable in (False, True):
        model.set_grad_checkpointing(enable)
        gradients.append(torch.autograd.grad(model(x).square().sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients)


def test_the_first_batch_sets_the_necks_statistics():
    model = timm.create_model("kspd_resnet18", num_classes=0, pool_options={"reduce_to": 32}, embed_dim=0)
    model.backbone.eval()
    x = torch.randn(8, 3, 64, 64)
    in_training = model(x)
    torch.testing.assert_close(model.eval()(x), in_training, atol=1e-4, rtol=0)


@pytest.fixture
def saved(tmp_path):
    kr.save_model(timm.create_model("kspd_net", backbone="test_resnet", num_classes=3, **SMALL), tmp_path / "model")
    return tmp_path / "model"


def test_another_number_of_classes_replaces_the_classifier_alone(saved):
    x = torch.randn(2, 3, 64, 64)
    other = timm.create_model(f"local-dir:{saved}", pretrained=True, num_classes=9).eval()
    assert other(x).shape == (2, 9)
    assert torch.equal(other.embed(x), kr.load_model(saved).embed(x))


def test_a_model_loads_from_the_hubs_cache(saved, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--someone--birds", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    (repository / "snapshots").mkdir()
    x = torch.randn(1, 3, 64, 64)
    expected = kr.load_model(saved)(x)
    saved.rename(repository / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert torch.equal(kr.load_model("hf-hub:someone/birds")(x), expected)


def test_a_pickle_is_never_loaded(saved):
    torch.save(kr.load_model(saved).state_dict(), saved / "pytorch_model.bin")
    (saved / "model.safetensors").unlink()
    with pytest.raises(kr.KSPDError, match=r"model\.safetensors"):
        kr.load_model(saved)


def test_a_newer_format_and_a_used_folder_are_refused(saved):
    with pytest.raises(kr.KSPDError, match="already in use"):
        kr.save_model(kr.load_model(saved), saved)
    config = json.loads((saved / "config.json").read_text())
    config["model_args"]["format_version"] = 99
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises(kr.KSPDError, match="Upgrade"):
        kr.load_model(saved)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backbone": "resnet81"}, "Did you mean"),
        ({"backbone": "resnet18.nothing"}, "resnet18.a1_in1k"),
        ({"backbone": "resnet18", "pool": "kpsd"}, "Did you mean 'kspd'"),
        ({"backbone": "resnet18", "embed_dim": 0, "num_classes": 100_000}, "Lower embed_dim"),
        ({"backbone": "resnet18", "colour": "red"}, "colour"),
    ],
)
def test_mistakes_name_their_remedy(arguments, message):
    with pytest.raises(kr.KSPDError, match=message):
        timm.create_model("kspd_net", **arguments)


def test_weights_that_cannot_be_downloaded_are_explained(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(kr.KSPDError, match="Cannot get the pretrained weights of resnet18"):
        kr.load_model("resnet18")
