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


@pytest.mark.parametrize("name", ["keypoints", "sum", "mmd", "emd"])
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
    (explanation,) = explain(runner, pair[0], pair[1:], keypoints=False)
    np.testing.assert_allclose(explanation.heat, expected / expected.amax((1, 2), keepdim=True), atol=1e-5)
    assert explanation.heat.min() < 0.8
