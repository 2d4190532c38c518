"""MODEL means the same model through every entry point."""

import numpy as np
import pytest
import timm
import torch

import kspd_retrieval as kr
from kspd_retrieval._models import fingerprint
from tests.models.backbones import write_backbone


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """A transformer, since its heads differ the most."""
    folder = tmp_path_factory.mktemp("backbones") / "vit"
    write_backbone(folder, "test_vit")
    return f"local-dir:{folder}"


def test_load_model_gives_a_backbone_the_head_that_swap_pool_gives(backbone):
    swapped = kr.swap_pool(timm.create_model(backbone, pretrained=True))
    assert kr.load_model(backbone).head == swapped.head


def test_a_backbone_measures_the_same_by_name_and_as_an_object(backbone, lookalikes):
    assert kr.evaluate(backbone, lookalikes / "test") == kr.evaluate(kr.load_model(backbone), lookalikes / "test")


def test_embed_uses_the_model_that_load_model_gives(backbone, kspd, photos, tmp_path):
    kspd("embed", backbone, photos / "test", "--out", tmp_path / "test.npz")
    with np.load(tmp_path / "test.npz") as written:
        assert written["fingerprint"] == fingerprint(kr.load_model(backbone))


def test_an_index_gives_a_backbone_that_head_too(backbone, photos, tmp_path):
    kr.Index.build(tmp_path / "index", photos / "train/class0", backbone)
    assert kr.load_model(tmp_path / "index").head == kr.load_model(backbone).head


def test_a_backbone_takes_an_image_size(backbone):
    model = kr.load_model(backbone, image_size=96)
    assert timm.data.resolve_model_data_config(model)["input_size"] == (3, 96, 96)


def test_a_saved_model_takes_only_its_own_image_size(model_folder):
    assert fingerprint(kr.load_model(model_folder, image_size=32)) == fingerprint(kr.load_model(model_folder))
    with pytest.raises(kr.KSPDError, match="32 x 32 px, not 96"):
        kr.load_model(model_folder, image_size=96)


def test_a_model_object_is_returned_as_it_is(model_folder):
    model = kr.load_model(model_folder).train()
    assert kr.load_model(model) is model
    assert model.training


def test_evaluate_leaves_a_model_object_as_it_is(model_folder, photos):
    model = kr.load_model(model_folder).double().train()
    kr.evaluate(model, photos)
    assert model.training
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float64}
