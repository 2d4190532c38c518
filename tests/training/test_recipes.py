import pytest
import timm
import torch

import kspd_retrieval as kr
from kspd_retrieval._files import shipped
from kspd_retrieval._training import as_toml, load_recipe, parse_overrides
from tests import layouts
from tests.models.backbones import write_backbone

CLEAN = 'extends = "cpu"\n[train]\nepochs = 3\nlr = 1e-3\n'


def test_a_recipe_extends_another_and_overrides_come_last(tmp_path):
    (tmp_path / "base.toml").write_text(CLEAN)
    (tmp_path / "mine.toml").write_text('extends = "base.toml"\ntrain.epochs = 4\n')
    words = ["data.root=2024", "model.pretrained=False", "model.pool_options.function=log", "train.head_lr=.5"]
    recipe = load_recipe(tmp_path / "mine.toml", parse_overrides(words))
    assert (recipe.train.epochs, recipe.train.lr, recipe.train.head_lr, recipe.model.backbone) == (
        4,
        1e-3,
        0.5,
        "resnet18",
    )
    assert (recipe.data.root, recipe.model.pretrained, recipe.model.pool_options) == (
        "2024",
        False,
        {"function": "log"},
    )
    (tmp_path / "resolved.toml").write_text(as_toml(recipe))
    assert load_recipe(tmp_path / "resolved.toml") == recipe


def test_a_recipe_saved_by_notepad_is_the_same_recipe(tmp_path):
    (tmp_path / "clean.toml").write_text(CLEAN)
    (tmp_path / "notepad.toml").write_bytes(CLEAN.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_recipe(tmp_path / "notepad.toml") == load_recipe(tmp_path / "clean.toml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b'data.root = "C:\\Users\\me"', "Windows path"),
        (b'data.root = "C:\\temp\\new"', "Windows path"),
        (b"[train]\nepoch = 3", "Did you mean 'train.epochs'"),
        (b"epochs = 3", "Did you mean 'train.epochs'"),
        (b"[trian]\nseed = 3", "Did you mean 'train.seed'"),
        (b"train.epochs = -1", "train.epochs is -1"),
        (b"train.epochs = true", "train.epochs is True"),
        (b'extends = "recipe.toml"', "extends itself"),
        (b'extends = "cpus"', "Did you mean 'cpu'"),
        (b"format_version = 2", "Upgrade"),
    ],
)
def test_a_mistake_is_named(content, message, tmp_path):
    (tmp_path / "recipe.toml").write_bytes(content)
    with pytest.raises(kr.KSPDError, match=message):
        load_recipe(tmp_path / "recipe.toml")


LAYOUTS = {"cars": layouts.cars, "aircraft": layouts.aircraft, "indoor": layouts.indoor, "products": layouts.products}
FEW_STEPS = {"model.pretrained": False, "train.head_epochs": 1, "train.epochs": 1, "train.batch_size": 4}


@pytest.fixture(scope="module")
def quick_to_build(tmp_path_factory):
    """Gives, for a VGG's name, the same layers without the large classifier. Other backbones stay as they are."""
    root = tmp_path_factory.mktemp("backbones")

    def backbone(name):
        if not name.startswith("vgg"):
            return name
        if not (root / name).exists():
            write_backbone(root / name, name)
        return f"local-dir:{root / name}"

    return backbone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides"),
    [(name, {}) for name in shipped("recipes")]
    + [
        ("paper", {key: value})
        for key, value in [
            ("model.pool_options.function", "log"),
            ("model.pool", "cov"),
            ("model.norm", "sqrt"),
            ("model.norm", "none"),
        ]
    ],
    ids=str,
)
def test_every_shipped_recipe_runs_on_its_layout(name, overrides, quick_to_build, tmp_path):
    data = LAYOUTS.get(name.rpartition("-")[2], layouts.cub)(tmp_path / "data")
    recipe = load_recipe(name, overrides)
    small = {"data.root": data, "data.image_size": 48, "model.backbone": quick_to_build(recipe.model.backbone)}
    metrics = kr.train(name, FEW_STEPS | overrides | small, out=tmp_path / "run")
    assert metrics["queries"] == 8
    assert ("top1" in metrics) == (not name.startswith("retrieval"))
    assert kr.load_model(tmp_path / "run").head.pool == recipe.model.pool


@pytest.mark.slow
def test_vgg16_takes_training_steps_at_the_papers_size():
    model, images, losses = timm.create_model("kspd_vgg16", num_classes=2, embed_dim=0), torch.randn(2, 3, 448, 448), []
    first = model.backbone.net.features[0].weight
    optimizer, before = torch.optim.Adam(model.parameters(), 1e-5), first.detach().clone()
    for _ in range(2):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(images), torch.arange(2))).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[1] < losses[0] and not first.equal(before)
