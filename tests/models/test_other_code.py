"""The model among other people's code: edited, traced, or not ours at all."""

import json

import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.utils import reparameterize_model
from torch import nn
from torch.nn.utils import prune

import kspd_retrieval as kr
from kspd_retrieval._models import fingerprint


def small(backbone="test_resnet", **settings):
    options = {"num_classes": 0, "head": "joined", "embed_dim": 16, "img_size": 64}
    return timm.create_model("kspd_net", backbone=backbone, **options | settings).eval()


def with_an_adapter():
    model = small("test_vit")
    attention = model.backbone.net.blocks[0].attn
    attention.qkv = nn.Sequential(attention.qkv, nn.Identity())
    return model


def with_another_activation():
    model = small("test_vit")
    for block in model.backbone.net.blocks:
        block.mlp.act = nn.Sigmoid()
    return model


def in_half_precision():
    model = small("test_vit")
    for block in model.backbone.net.blocks:
        block.mlp.act = nn.SiLU()
    return model.half()


def pruned():
    model = small()
    prune.l1_unstructured(model.backbone.net.conv1[0], "weight", 0.3)
    return model


def with_another_stride():
    model = small()
    model.backbone.net.maxpool.stride = 1
    return model


@pytest.mark.parametrize(
    "edited",
    [
        with_an_adapter,
        with_another_activation,
        with_another_stride,
        in_half_precision,
        pruned,
        lambda: reparameterize_model(small("mobileone_s0")),
    ],
)
def test_a_model_that_would_not_open_the_same_is_not_saved(edited, tmp_path):
    with pytest.raises(kr.KSPDError, match=r"nothing was saved.*Merge adapters.*state_dict"):
        kr.save_model(edited(), tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("pool", ["kspd", "gem"])
@pytest.mark.parametrize(
    "settings", [{}, {"backbone": "eva02_tiny_patch14_224", "img_size": 56, "backbone_args": {"depth": 3}}]
)
def test_a_model_in_half_precision_is_saved_with_its_own_pool_or_another(settings, pool, tmp_path):
    model = small(**settings)
    model.reset_classifier(3, pool)
    model.bfloat16()
    kr.save_model(model, tmp_path / "model")
    assert fingerprint(kr.load_model(tmp_path / "model")) == fingerprint(model.float())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings", [{}, {"backbone": "test_vit", "focus": "learned"}, {"pool": "cov"}, {"pool": "bilinear"}], ids=str
)
def test_a_trace_passes_its_check_and_is_saved(settings, tmp_path):
    model, x = small(pool_options={"reduce_to": 8}, **settings), torch.randn(3, 3, 64, 64)
    torch.jit.save(torch.jit.trace(model, x[:1]), tmp_path / "traced.pt")
    torch.testing.assert_close(torch.jit.load(tmp_path / "traced.pt")(x), model(x), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_the_intermediates_are_the_backbone_s(name):
    net, x = timm.create_model(name).eval(), torch.randn(1, 3, 160, 160)
    model = kr.swap_pool(net, layers=[1, 2])
    features, maps = model.forward_intermediates(x)
    torch.testing.assert_close(maps, net.forward_intermediates(x, intermediates_only=True)[: len(maps)])
    torch.testing.assert_close(features, model.forward_features(x))
    assert [each.shape[1] for each in maps] == [stage["num_chs"] for stage in model.feature_info]
    torch.testing.assert_close(model.forward_intermediates(x, 1, intermediates_only=True), maps[-1:])


def test_another_pool_keeps_the_head_s_options():
    model = small()
    model.reset_classifier(3, "cov")
    assert model.head.pool_options == small(pool="cov").head.pool_options


@pytest.mark.parametrize(
    ("name", "size", "arguments"),
    [
        ("hiera_tiny_224", 64, {"embed_dim": 16, "stages": [1, 1, 1, 1]}),
        ("gemma4_vit_167m", 96, {"depth": 1}),
        ("naflexvit_base_patch16_gap", (64, 96), {"depth": 3, "embed_dim": 48}),
        ("maxvit_pico_rw_256", (64, 128), {}),
        ("resnet50_clip", (64, 96), {}),
    ],
)
@pytest.mark.slow
def test_an_unusual_backbone_runs_and_reopens_at_another_size(name, size, arguments, tmp_path):
    model = small(name, img_size=size, backbone_args=arguments)
    x = torch.randn(2, *model.pretrained_cfg["input_size"])
    kr.save_model(model, tmp_path / "model")
    torch.testing.assert_close(kr.load_model(tmp_path / "model")(x), model(x))


def test_a_size_that_a_backbone_cannot_take_is_explained():
    with pytest.raises(kr.KSPDError, match="maxvit_pico_rw_256 cannot give its feature maps at 100 x 100 px"):
        small("maxvit_pico_rw_256", img_size=100)


class Tower(nn.Module):
    """CLIP's image tower as its paper has it, of one block, with open_clip's names."""

    def __init__(self, width=64):
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 8, 8, bias=False)
        shapes = {"class_embedding": [width], "positional_embedding": [17, width], "proj": [width, 24]}
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape)))
        self.ln_pre, self.ln_post, ln_1, ln_2 = (nn.LayerNorm(width) for _ in range(4))
        mlp = nn.ModuleDict({"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)})
        block = {"ln_1": ln_1, "attn": nn.MultiheadAttention(width, 1, batch_first=True), "ln_2": ln_2, "mlp": mlp}
        self.transformer = nn.ModuleDict({"resblocks": nn.ModuleList([nn.ModuleDict(block)])})

    def forward(self, x):
        x = torch.cat([self.class_embedding.expand(len(x), 1, -1), self.conv1(x).flatten(2).mT], 1)
        x, (block,) = self.ln_pre(x + self.positional_embedding), self.transformer.resblocks
        x = x + block.attn(*[block.ln_1(x)] * 3)[0]
        hidden = block.mlp.c_fc(block.ln_2(x))
        x = x + block.mlp.c_proj(hidden * (1.702 * hidden).sigmoid())
        return self.ln_post(x[:, 0]) @ self.proj


def test_an_open_clip_tower_keeps_its_activation_and_its_projection(tmp_path):
    tower, x = Tower().eval(), torch.randn(2, 3, 32, 32)
    vision = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 8}
    config = {"model_cfg": {"embed_dim": 24, "quick_gelu": True, "vision_cfg": vision}}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    save_file(tower.state_dict(prefix="visual."), tmp_path / "open_clip_model.safetensors")
    model = small(f"local-dir:{tmp_path}", pretrained=True, img_size=32, pool="cls", embed_dim=0, norm="none")
    kr.save_model(model, tmp_path / "saved")
    torch.testing.assert_close(kr.load_model(tmp_path / "saved")(x), nn.functional.normalize(tower(x)))
    assert (
        kr.load_model(f"local-dir:{tmp_path}", image_size=(32, 48)).pretrained_cfg["mean"] == timm.data.OPENAI_CLIP_MEAN
    )


class Colours(nn.Module):
    def forward(self, x):
        return x.view(len(x), 3, -1).mean(2)


def with_our_pool():
    net = timm.create_model("test_resnet", num_classes=0)
    net.global_pool = kr.KSPDPool(net.num_features, reduce_to=8)
    return net


def test_any_module_measures_as_the_model_that_it_wraps(model_folder, lookalikes):
    model = kr.fit_head(kr.load_model(model_folder), lookalikes)
    assert kr.evaluate(nn.Sequential(model), lookalikes) == kr.evaluate(model, lookalikes)


@pytest.mark.parametrize(
    "create", [Colours, with_our_pool, lambda: nn.Sequential(with_an_adapter()), lambda: nn.Sequential(pruned())]
)
def test_any_module_is_indexed_and_opens_only_with_itself(create, photos, tmp_path):
    module, query = create(), photos / "train/class2/0.jpg"
    with kr.Index.build(tmp_path / "index", photos / "train", module, image_size=64) as index:
        index.add_image(photos / "test/class1/0.jpg", "class1")
    with kr.Index.open(tmp_path / "index", model=module) as index:
        assert index.query(query).matches[0].score == pytest.approx(1, abs=1e-4)
    with kr.Index.open(tmp_path / "index") as index, pytest.raises(kr.KSPDError, match="model=module"):
        index.query(query)
    with pytest.raises(kr.KSPDError, match="not the model"):
        kr.Index.open(tmp_path / "index", model=nn.Sequential(module, nn.Tanh()))


def test_an_index_moves_between_a_module_and_a_model(model_folder, photos, tmp_path):
    query = photos / "test/class2/0.jpg"
    with kr.Index.build(tmp_path / "index", photos / "train", model_folder) as index:
        index.rebuild(model=Colours())
        assert (index.info()["dim"], index.query(query).label) == (3, "class2")
        index.export(tmp_path / "export")
        index.rollback()
        assert index.info()["dim"] == 16
        assert index.query(query).matches


@pytest.mark.parametrize(("module", "message"), [(nn.Identity(), "one vector"), (nn.Linear(5, 2), "fails on a batch")])
def test_a_module_that_gives_no_vectors_is_explained(module, message, photos):
    with pytest.raises(kr.KSPDError, match=message):
        kr.evaluate(module, photos)


class Powered(nn.Module):
    def __init__(self, power):
        super().__init__()
        self.module, self.power = small(), power

    def forward(self, x):
        return x.abs().pow(self.power).mean((2, 3))


def test_a_user_s_wrapper_is_not_taken_for_the_model_inside_it_nor_for_another_of_its_kind(photos, tmp_path):
    module, query = Powered(1), photos / "train/class2/0.jpg"
    with pytest.raises(kr.KSPDError, match="not a kspd model"):
        kr.save_model(nn.DataParallel(module), tmp_path / "model")
    with pytest.raises(kr.KSPDError, match="cannot be a function"):
        kr.evaluate(module.forward, photos)
    with kr.Index.build(tmp_path / "index", photos / "train", module, image_size=64) as index:
        assert index.info()["dim"] == 3
        index.query(query)
        module.power = 3
        with pytest.raises(kr.KSPDError, match="another vector"):
            kr.Index.open(tmp_path / "index", model=module).query(query)
        index.rebuild(module)
        assert index.query(query).matches[0].score == pytest.approx(1, abs=1e-5)
