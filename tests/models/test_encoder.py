import copy

import pytest
import timm
import torch

import kspd_retrieval as kr
from kspd_retrieval._models import Encoder, cut_before
from tests.models.backbones import slim


def model_of(backbone, **settings):
    small = {"img_size": 64, "pool_options": {"reduce_to": 12}, "embed_dim": 8, "num_classes": 3, "head": "tuned"}
    model = timm.create_model("kspd_net", backbone=backbone, **small | slim(backbone) | settings)
    for name, parameter in model.backbone.named_parameters():  # A residual block starts as the identity.
        if parameter.ndim == 1 and name.endswith("weight"):
            torch.nn.init.uniform_(parameter, 0.5, 1)
    return model.eval()


@torch.no_grad()
def test_the_encoder_gives_the_models_outputs_from_wherever_it_starts():
    model, x = model_of("test_resnet", horde={"dim": 16, "order": 3, "joined": True}), torch.randn(3, 3, 64, 64)
    encoder = Encoder(model, cut=cut_before(model.backbone, 2, x))
    logits, embedding = model(x, return_embedding=True)
    expected = {"logits": logits, "embedding": embedding, "predicted": logits.argmax(1)}
    for names in (["images"], ["front"], ["earlier_map", "last_map"], ["descriptor", "orders"]):
        torch.testing.assert_close(encoder(encoder({"images": x}, names), list(expected)), expected)


def test_the_encoder_is_captured_as_one_graph():
    model, pixels = model_of("test_resnet", pool="gem", pool_options={}), torch.randint(256, (2, 64, 64, 3)).byte()
    encoder, arguments = Encoder(model), ({"pixels": pixels}, ["embedding", "logits"])
    torch.testing.assert_close(torch.compile(encoder, fullgraph=True, backend="eager")(*arguments), encoder(*arguments))


@pytest.mark.parametrize("backbone", ["vgg11", "resnet18", "test_efficientnet", "test_convnext"])
def test_a_cut_shares_the_weights_and_leaves_the_backbone_whole(backbone):
    model, x = model_of(backbone), torch.randn(1, 3, 64, 64)
    before = model.backbone(x)
    cut = cut_before(model.backbone, 2, x)
    front, rest = set(cut.front.parameters()), set(cut.rest.parameters())
    assert front and rest and not front & rest and front | rest == set(model.backbone.parameters())
    torch.testing.assert_close([model.backbone(x), cut.rest(cut.front(x))], [before, before])


@pytest.mark.parametrize("backbone", ["resnet18", "test_efficientnet", "test_byobnet", "vgg11_bn", "densenet121"])
def test_checkpointing_changes_no_output_gradient_or_statistic_of_a_batch_norm(backbone):
    plain, x = model_of(backbone, pool="avg", pool_options={}).double().train(), torch.randn(6, 3, 32, 32).double()
    checkpointed, found = copy.deepcopy(plain), []
    checkpointed.set_grad_checkpointing()
    for model in (plain, checkpointed):
        (logits := model(x)).square().sum().backward()
        found.append([logits, [parameter.grad for parameter in model.parameters()], model.state_dict()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("training", [True, False])
def test_checkpointing_keeps_less_for_the_backward_pass(training):
    model, kept = kr.swap_pool(timm.create_model("resnet18"), "avg").train(training), []
    for enable in (False, True):
        model.set_grad_checkpointing(enable)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, to=sizes: to.append(x.nbytes) or x, lambda x: x):
            model.backbone(torch.randn(4, 3, 96, 96))
        kept.append(sum(sizes))
    assert kept[1] < kept[0] / 2
