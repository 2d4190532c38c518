"""Re-rankers and heat maps, on cases whose answer is known."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from kspd_retrieval._data import Batch, View
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import Cache, Runner
from kspd_retrieval._search import explain, retrieval_metrics
from kspd_retrieval._search.evaluation import Embedded, reordering
from kspd_retrieval._search.reciprocal import by_reciprocal_neighbours
from tests.search.test_metrics import on_a_circle, samples

CPU = Processes.single("cpu")


def recall(name, vectors, labels, maps=None):
    """Of the first image, among the others."""
    images, cache = samples(labels), Cache(CPU)
    views, held = [View(image.path) for image in images], np.arange(1, len(images))
    if maps is not None:
        cache.put(views, Batch({"last_map": maps}, []))
    embedded = Embedded({view: row for row, view in enumerate(views)}, vectors, held, cache)
    reorder = name and reordering(name, embedded, np.array([0]), held)
    return retrieval_metrics(images[:1], vectors[:1], images[1:], vectors[1:], reorder)["recall@1"]


def test_expansion_moves_the_query_towards_its_neighbours():
    vectors = on_a_circle(0, -10, 12, 14, 16, 18)  # Expanded, the query lies at about 8 degrees.
    assert [recall(name, vectors, "abaaaa") for name in (None, "qe")] == [0, 1]


def slow_reciprocal(vectors):
    """The paper's steps, with sets. Row 0 is the query."""
    cosines = vectors @ vectors.T
    order = np.argsort(-cosines, axis=1)

    def reciprocal(i, k):
        return {j for j in order[i, : k + 1] if i in order[j, : k + 1]}

    weights = np.zeros_like(cosines)
    for i in range(len(vectors)):
        near = reciprocal(i, 20)
        others = (reciprocal(j, 10) for j in near)
        members = list(near.union(*(other for other in others if 3 * len(other & near) > 2 * len(other))))
        weights[i, members] = np.exp(cosines[i, members]) / np.exp(cosines[i, members]).sum()
    query, *candidates = (weights[nearest[:6]].mean(0) for nearest in order)
    jaccard = [np.minimum(query, other).sum() / np.maximum(query, other).sum() for other in candidates]
    return 0.7 * cosines[0, 1:] + 0.3 * np.array(jaccard)


@pytest.mark.parametrize("count", [2, 5, 101])
def test_reciprocal_neighbours_agree_with_the_papers_steps(count):
    vectors = torch.nn.functional.normalize(torch.randn(3, count, 6), dim=2).numpy()
    expected = [slow_reciprocal(block) for block in vectors]
    np.testing.assert_allclose(by_reciprocal_neighbours(vectors[:, 0], vectors[:, 1:]), expected, atol=1e-5)
    np.testing.assert_allclose(by_reciprocal_neighbours(vectors[0, 0], vectors[0, 1:]), expected[0], atol=1e-5)


def test_reciprocal_neighbours_pass_over_a_near_image_that_belongs_with_others():
    vectors = on_a_circle(0, -10, *np.linspace(-12, -13, 29), *np.linspace(10.5, 11.5, 15))
    assert [recall(name, vectors, "a" + "b" * 30 + "a" * 15) for name in (None, "reciprocal")] == [0, 1]


@pytest.mark.parametrize("name", ["patches", "sum", "mmd", "emd"])
def test_local_descriptors_break_a_near_tie(name):
    vectors, maps = on_a_circle(0, 10, 11, 50, 60), torch.randn(5, 32, 6, 6)
    maps[2] = maps[0] + 0.05 * torch.randn(32, 6, 6)
    assert [recall(reranker, vectors, "ababb", maps) for reranker in (None, name)] == [0, 1]


def test_under_average_pooling_a_positions_heat_is_its_product_with_the_other_embedding():
    settings = {"pool": "avg", "norm": "none", "embed_dim": 0, "num_classes": 0, "img_size": 96}
    runner = Runner.of(timm.create_model("kspd_net", backbone="test_resnet", **settings).eval(), CPU)
    rng = np.random.default_rng(0)
    pair = [Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((96, 96)) for _ in range(2)]
    maps = runner.collect([View(image) for image in pair], ["last_map"], "").tensors["last_map"]
    expected = torch.einsum("bchw,bc->bhw", maps, maps.mean((2, 3)).flip(0)).clamp_min(0)
    (explanation,) = explain(runner, pair[0], pair[1:])
    np.testing.assert_allclose(explanation.heat, expected / expected.amax((1, 2), keepdim=True), atol=1e-5)
    assert explanation.heat.min() < 0.8
