"""The CPU can compute in fp16 too, so the choice that a GPU makes is tested here."""

from dataclasses import replace

import pytest
import torch

import kspd_retrieval as kr
from kspd_retrieval._data import View
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import Runner
from kspd_retrieval._embedding.half import HalfPrecision
from tests.photographs import picture

VIEWS = [View(picture(n % 9, n)) for n in range(48)]


@pytest.fixture
def runners(model_folder):
    plain = replace(Runner.of(kr.load_model(model_folder), Processes.single("cpu")), batch_size=8)
    return plain, replace(plain, half=HalfPrecision(plain.encoder))


def embed(runner, views=VIEWS, output="embedding"):
    return runner.collect(views, [output], "Embedding").tensors[output]


def spoil_fp16(runner, change):
    def hook(_, __, found):
        return {name: change(x) if torch.is_autocast_enabled("cpu") else x for name, x in found.items()}

    runner.model.backbone.register_forward_hook(hook)


def test_fp16_takes_over_after_a_trial_and_only_for_embeddings(runners):
    plain, half = runners
    exact, found = embed(plain), embed(half)
    assert (found == exact).all(1).tolist() == [True] * 32 + [False] * 16
    assert torch.cosine_similarity(found - exact.mean(0), exact - exact.mean(0)).min() > 0.999
    assert torch.equal(embed(half, output="descriptor"), embed(plain, output="descriptor"))


def test_a_model_that_fp16_changes_stays_in_fp32(runners):
    plain, half = runners
    spoil_fp16(plain, lambda x: x + 0.3 * x.std() * torch.randn_like(x))
    assert torch.equal(embed(half), embed(plain))


def test_images_that_overflow_later_are_embedded_again(runners):
    plain, half = runners
    embed(half)
    spoil_fp16(plain, lambda x: x * torch.inf)
    assert torch.equal(embed(half), embed(plain))
