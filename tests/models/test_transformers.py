"""A transformer's token, attention, layers, sizes and cut."""

import pytest
import timm
import torch

import kspd_retrieval as kr
from kspd_retrieval._models import Encoder, cut_before, fingerprint, trained_weights
from tests.models.backbones import write_backbone

TINY_VIT = {"depth": 4, "embed_dim": 48, "num_heads": 3}
WITH_TOKENS = {
    "class token": ("test_vit", {}),
    "registers": ("vit_small_patch14_reg4_dinov2", TINY_VIT),
    "two tokens": ("deit_tiny_distilled_patch16_224", TINY_VIT),
    "attention pool": ("test_vit3", {}),
    "rotary": ("eva02_tiny_patch14_224", TINY_VIT | {"global_pool": "token"}),
    "averaging": ("eva02_tiny_patch14_224", TINY_VIT),
    "position bias": ("beit_base_patch16_224", TINY_VIT | {"global_pool": "token"}),
}
kinds = pytest.mark.parametrize("kind", WITH_TOKENS)


def net_of(kind):
    name, args = WITH_TOKENS[kind]
    net = timm.create_model(name, img_size=64, num_classes=3, **args).eval()
    for name, weight in net.named_parameters():  # Attention starts nearly even, and a layer's scale near 0.
        if "qkv" in name or "gamma" in name or "bias_table" in name or name.startswith("attn_pool."):
            torch.nn.init.normal_(weight, std=0.3)
    return net


def swapped(net, pool="kspd", **options):
    return kr.swap_pool(net, pool, **({"reduce_to": 12} if pool == "kspd" else {}) | {"embed_dim": 8} | options)


@kinds
@torch.no_grad()
def test_cls_is_the_backbones_own_embedding(kind):
    net, x = net_of(kind), torch.randn(2, 3, 64, 64)
    own = net.forward_head(net.forward_features(x), pre_logits=True)
    model = swapped(net, "cls", norm="none", embed_dim=0)
    torch.testing.assert_close(model.embed(x), torch.nn.functional.normalize(own))


@pytest.mark.parametrize("kind", ["class token", "registers", "rotary", "position bias"])
@torch.no_grad()
def test_the_attention_is_what_timms_unfused_attention_computes(kind):
    net, x, seen = net_of(kind), torch.randn(2, 3, 64, 64), []
    attention = swapped(net).backbone(x)["attention"]
    net.blocks[-1].attn.fused_attn = False
    net.blocks[-1].attn.attn_drop.register_forward_hook(lambda _, __, weights: seen.append(weights))
    net(x)
    expected = seen[0][:, :, 0, net.num_prefix_tokens :].mean(1)
    assert expected.std() > 0.2 * expected.mean()
    torch.testing.assert_close(attention.flatten(1), expected, atol=1e-5, rtol=1e-3)


def test_the_joined_descriptor_is_the_attended_pools_and_the_token():
    model = swapped(net_of("class token"))
    found = model.backbone(torch.randn(2, 3, 64, 64))
    found["attention"] = torch.zeros(2, 1, 4, 4)
    found["attention"][..., :2, :] = 1  # The lower half is not looked at, and so cannot matter.
    pools = zip(model.pools, ("earlier_map", "last_map"), strict=True)
    expected = torch.cat([*(pool(found[name][:, :, :2]) for pool, name in pools), found["token"]], 1)
    torch.testing.assert_close(model.describe(found), expected, atol=1e-4, rtol=0)


@kinds
@pytest.mark.parametrize("pool", ["kspd", "avg", "cls"])
def test_every_trained_weight_gets_a_gradient_and_the_model_is_stored_whole(kind, pool, tmp_path):
    model, x = swapped(net_of(kind), pool), torch.randn(3, 3, 64, 64)
    model.train()(x).square().sum().backward()
    assert [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None] == []
    kr.save_model(model.eval(), tmp_path / "model")
    loaded = kr.load_model(tmp_path / "model")
    assert fingerprint(loaded) == fingerprint(model)
    torch.testing.assert_close(loaded(x), model(x))
    torch.testing.assert_close(model.forward_head(model.forward_features(x)), model(x), atol=1e-3, rtol=0)


def test_a_model_that_averages_its_patches_is_not_focused_by_an_untrained_attention():
    assert swapped(timm.create_model("test_vit", global_pool="avg")).backbone.outputs[2:] == ("token",)
    assert swapped(timm.create_model("test_vit2")).backbone.outputs == ("earlier_map", "last_map")
    with pytest.raises(kr.KSPDError, match="test_vit2 has neither"):
        swapped(timm.create_model("test_vit2"), "cls")


@torch.no_grad()
def test_dinov3_gives_its_class_token_though_timm_averages(tmp_path):
    net, x = timm.create_model("vit_small_patch16_dinov3", depth=2).eval(), torch.randn(1, 3, 64, 64)
    kr.save_model(swapped(net), tmp_path / "model")
    found = kr.load_model(tmp_path / "model").backbone(x)
    assert "attention" in found
    torch.testing.assert_close(found["token"], net.forward_features(x)[:, 0])


@pytest.mark.parametrize("head", ["joined", "tuned"])
@torch.no_grad()
def test_layers_choose_the_maps(head, tmp_path):
    net, x = net_of("class token"), torch.randn(1, 3, 64, 64)
    kr.save_model(swapped(net, layers=[-3, 1], head=head), tmp_path / "model")
    found = kr.load_model(tmp_path / "model").backbone(x)
    expected = net.forward_intermediates(x, [1, 3], norm=True, intermediates_only=True)
    torch.testing.assert_close([found["earlier_map"], found["last_map"]], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [2, 6]}, "layers 0 to 5"),
        ({"layers": [5, -1]}, "each once"),
        ({"layers": [1, 2, 3]}, "one layer or two"),
        ({"layers": [1, 2], "stages": 1}, "Leave out stages"),
    ],
)
def test_wrong_layers_are_explained(options, message):
    with pytest.raises(kr.KSPDError, match=message):
        swapped(net_of("class token"), **options)


@kinds
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_cut_gives_the_whole_backbones_outputs_and_gradients(kind, checkpointing):
    model, x = swapped(net_of(kind)).double(), torch.randn(5, 3, 64, 64).double()
    model.set_grad_checkpointing(checkpointing)
    cut, weights = cut_before(model.backbone, 1, x[:1]), trained_weights(model.backbone, 1)

    def gradients(found):
        return found, torch.autograd.grad(model.from_maps(found)[0].square().sum(), weights)

    whole, front = gradients(model.backbone(x)), cut.front(x).detach()
    model.backbone.net.blocks[0].register_forward_pre_hook(lambda *_: pytest.fail("A frozen block ran again."))
    torch.testing.assert_close(gradients(cut.rest(front)), whole)


def test_the_encoder_of_a_joined_head_is_captured_as_one_graph():
    model = swapped(timm.create_model("test_vit", img_size=64).eval(), "bilinear", reduce_to=8)
    encoder, arguments = Encoder(model), ({"images": torch.randn(2, 3, 64, 64)}, ["embedding"])
    torch.testing.assert_close(torch.compile(encoder, fullgraph=True, backend="eager")(*arguments), encoder(*arguments))


@pytest.mark.parametrize(("name", "size"), [("test_vit3", 96), ("test_vit3", 100), ("test_vit", 100)])
@pytest.mark.parametrize("source", ["local-dir", "hf-hub"])
@pytest.mark.slow
def test_a_stored_transformer_indexes_at_any_size(source, name, size, kspd, photos, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--someone--vit", "0" * 40
    net = write_backbone(repository / "snapshots" / commit, name)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    model = "hf-hub:someone/vit" if source == "hf-hub" else f"local-dir:{repository / 'snapshots' / commit}"

    status, _, err = kspd("index", "build", tmp_path / "index", photos / "test", "--model", model, "--image-size", size)
    assert status == 0, err
    stored = kr.load_model(tmp_path / "index")
    assert (tuple(stored.pretrained_cfg["input_size"]), stored.head.join) == ((3, size, size), True)
    assert stored.backbone.net.blocks[0].mlp.fc1.weight.equal(net.blocks[0].mlp.fc1.weight)
    (best,) = kr.Index.open(tmp_path / "index").query(photos / "test/class1/0.jpg", 1).matches
    assert (best.label, best.score) == ("class1", pytest.approx(1, abs=1e-3))


def test_a_size_is_refused_for_a_fitted_model_and_a_pickle_for_a_backbone(photos, run, tmp_path):
    with pytest.raises(kr.KSPDError, match="64 x 64 px, not 96"):
        kr.Index.build(tmp_path / "index", photos, run, image_size=96)
    torch.save(write_backbone(tmp_path / "vit", "test_vit").state_dict(), tmp_path / "vit/pytorch_model.bin")
    (tmp_path / "vit/model.safetensors").unlink()
    with pytest.raises(kr.KSPDError, match="a pickle is never opened"):
        kr.Index.build(tmp_path / "index", photos, f"local-dir:{tmp_path / 'vit'}")
