"""What every registered pool must do."""

import pytest
import torch

import kspd_retrieval as kr
from kspd_retrieval._pooling import pool_options
from tests.photographs import TINY

SMALL = {"dim": 64, "codewords": 4, "reduce_to": 12}


def small(name):
    return {key: value for key, value in SMALL.items() if key in pool_options(name)}


@pytest.mark.parametrize("name", kr.list_pools())
def test_shapes_values_and_gradients(name):
    pool = kr.create_pool(name, 16, **small(name))
    for x in (
        torch.randn(3, 16, 5, 4),
        torch.zeros(2, 16, 3, 3),
        torch.rand(1, 16, 1, 1),
        1e4 * torch.rand(2, 16, 2, 2),
    ):
        for autocast in (False, True):
            with torch.autocast("cpu", torch.bfloat16, autocast):
                out = pool(x.requires_grad_())
            assert (out.shape, out.dtype) == ((len(x), pool.out_features), torch.float32)
            gradients = torch.autograd.grad(out.sin().sum(), [x, *pool.parameters()])
            assert all(tensor.isfinite().all() for tensor in (out, *gradients))


@pytest.mark.parametrize(
    "name",
    [name if name in ("kspd", "cls") else pytest.param(name, marks=pytest.mark.slow) for name in kr.list_pools()],
)
def test_it_trains_saves_loads_and_serves_an_index(name, photos, tmp_path):
    settings = {"data.root": photos, "model.pool": name, "model.pool_options": small(name), "data.image_size": 96}
    if name == "cls":
        settings["model.backbone"] = "test_vit"
    metrics = kr.train("cpu", TINY | settings | {"train.head_epochs": 1, "train.epochs": 1}, out=tmp_path / "run")
    assert metrics["recall@1"] > 0.5
    assert kr.evaluate(tmp_path / "run", photos) == metrics
    query = photos / "train/class2/1.jpg"
    (best,) = kr.Index.build(tmp_path / "index", photos / "train", tmp_path / "run").query(query, 1).matches
    assert (best.label, best.score) == ("class2", pytest.approx(1, abs=1e-3))


@pytest.mark.parametrize("name", kr.list_pools())
def test_the_defaults_fit_in_memory_on_2048_channels(name):
    pool = kr.create_pool(name, 2048)
    assert pool.out_features <= 2048 * 2049 // 2
    assert sum(tensor.numel() for tensor in pool.state_dict().values()) < 40e6


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("horde", {"order": 1}, "at least 2"),
        ("sta", {"codewords": 64}, "Lower its option"),
        ("kspd", {"thetta": 1}, "Did you mean 'theta'"),
        ("kspd", {"alpha": 3}, "from 0.01 to 1"),
        ("bow", {"hard": "no"}, "true or false"),
    ],
)
def test_an_option_that_cannot_work_is_refused(name, options, message):
    with pytest.raises(kr.KSPDError, match=message):
        kr.create_pool(name, 512, **options)


def test_more_codewords_than_descriptors_are_refused():
    with pytest.raises(kr.KSPDError, match="Lower its option codewords"):
        kr.create_pool("bow", 8, codewords=100).initialize(torch.rand(2, 8, 3, 3))
