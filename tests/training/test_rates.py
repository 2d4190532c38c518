import pytest
import torch

from kspd_retrieval._training.rates import learning_rates, with_rates

AUTO = {"train.lr": "auto"}


def test_the_rate_follows_the_size_of_the_weights(job_of):
    job = job_of({})
    recipe = job.recipe.model_copy(update={"train": job.recipe.train.model_copy(update={"lr": "auto"})})
    for size, rate in ((0.25, 1e-3), (0.025, 1e-4)):  # ResNet-18's and VGG-16's.
        for weight in job.model.backbone.parameters():
            torch.nn.init.constant_(weight, size)
        assert with_rates(recipe, job.model).train.lr == rate


@pytest.mark.parametrize(
    ("backbone", "settings", "decay"),
    [("test_vit", AUTO, 0.8), ("test_vit", {"train.layer_decay": 0.5}, 0.5), ("test_resnet", AUTO, 1)],
)
def test_only_a_transformers_rates_fall_towards_its_input(backbone, settings, decay, job_of):
    job = job_of({"model.backbone": backbone} | settings)
    rates, net = learning_rates(job.phases()[0].objective, job.recipe.train), job.model.backbone.net
    blocks = net.blocks if backbone == "test_vit" else [net.layer1, net.layer2, net.layer3, net.layer4]
    expected = [job.recipe.train.lr * decay**above for above in reversed(range(len(blocks)))]
    assert [rates[next(block.parameters())] for block in blocks] == pytest.approx(expected)
    assert rates[job.model.classifier.weight] == job.recipe.train.head_lr
