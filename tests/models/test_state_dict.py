"""`load_state_dict` copies weights, and never changes the architecture."""

import pytest
import timm
import torch

import kspd_retrieval as kr
from kspd_retrieval._models import fingerprint

backbones = pytest.mark.parametrize("backbone", ["test_resnet", "test_vit", "test_vit3"])


def new_model(backbone, **options):
    net = timm.create_model(backbone, num_classes=3).eval()
    return kr.swap_pool(net, **{"reduce_to": 12, "embed_dim": 8} | options)


@backbones
@pytest.mark.parametrize("embed_dim", [8, 0])
@pytest.mark.parametrize("strict", [True, False])
def test_a_tuned_head_s_weights_are_refused_and_leave_the_model_as_it_was(backbone, embed_dim, strict):
    weights = new_model(backbone, head="tuned", embed_dim=embed_dim).state_dict()
    model = new_model(backbone, embed_dim=embed_dim)
    before = fingerprint(model)

    with pytest.raises(kr.KSPDError, match='head="tuned"'):
        model.load_state_dict(weights, strict=strict)
    assert fingerprint(model) == before


def test_they_are_refused_inside_another_module_too():
    weights = torch.nn.Sequential(new_model("test_resnet", head="tuned")).state_dict()
    with pytest.raises(kr.KSPDError, match='head="tuned"'):
        torch.nn.Sequential(new_model("test_resnet")).load_state_dict(weights)


@backbones
def test_the_head_that_the_error_names_takes_them(backbone):
    saved, model = new_model(backbone, head="tuned"), new_model(backbone, head="tuned")
    images = torch.randn(2, 3, 160, 160)
    model.load_state_dict(saved.state_dict())
    torch.testing.assert_close(model(images), saved(images))


@pytest.mark.parametrize("part", ["backbone.", "neck.projection."])
def test_a_part_of_the_weights_loads_and_leaves_the_head_joined(part):
    model = new_model("test_vit")
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    given = {name: value for name, value in new_model("test_vit").state_dict().items() if name.startswith(part)}

    model.load_state_dict(given, strict=False)
    torch.testing.assert_close(dict(model.state_dict()), expected | given, atol=0, rtol=0)
    assert model.head.join
