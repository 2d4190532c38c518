"""Training, embedding and search on a GPU, against the CPU."""

import numpy as np
import pytest
import torch

import kspd_retrieval as kr
from kspd_retrieval._data import View
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import Runner
from kspd_retrieval._search.neighbours import nearest
from kspd_retrieval._training import Job, load_recipe, read_splits
from tests.photographs import TINY, picture, write_classes, write_shelves

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_classes(root / "train", 4, 16)
    write_classes(root / "test", 4, 4, seed=1)
    return root


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_training_step_never_waits_for_the_device(data, precision):
    settings = {"data.root": data, "data.image_size": 64, "model.pretrained": False, "train.batch_size": 16}
    settings |= {"loss.metric.MultiSimilarityLoss.weight": 0}  # The library lists the pairs on the host.
    recipe = load_recipe("default", settings | {"train.refit": False, "train.precision": precision})
    phase = Job(recipe, read_splits(recipe), Processes.single("cuda")).phases()[-1]
    phase.begin(None)
    steps = phase.take_steps(0, 0)
    next(steps)
    torch.cuda.set_sync_debug_mode("error")
    try:
        next(steps)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert phase.read_steps(0)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_run_and_its_index_agree_with_the_cpu(data, compiled, tmp_path):
    settings = TINY | {"data.root": data, "train.precision": "auto", "train.compile": compiled}
    assert kr.train("cpu", settings, out=tmp_path / "run", device="cuda")["top1"] > 0.9
    views = [View(picture(n % 4, n)) for n in range(96)]
    exact = Runner.of(kr.load_model(tmp_path / "run"), Processes.single("cpu")).collect(views, ["embedding"], "")
    runner = Runner.of(kr.load_model(tmp_path / "run"), Processes.single("cuda"))
    runner.batch_size = 16
    found = runner.collect(views, ["embedding"], "")
    assert torch.cosine_similarity(found.tensors["embedding"], exact.tensors["embedding"]).min() > 0.999

    kr.Index.build(tmp_path / "index", data, tmp_path / "run", device="cuda")
    results = [kr.Index.open(tmp_path / "index", device=d).search(exact.tensors["embedding"]) for d in ("cpu", "cuda")]
    np.testing.assert_allclose(*([[match.score for match in r.matches] for r in each] for each in results), atol=1e-4)


def test_a_focus_is_learned_and_fine_tuned_under(tmp_path):
    settings = TINY | {"model.focus": "learned", "model.pool_options.reduce_to": 16, "train.precision": "auto"}
    kr.train("cpu", settings, data=write_shelves(tmp_path / "shelves"), out=tmp_path / "run", device="cuda")
    assert kr.load_model(tmp_path / "run").focus.coefficients[:-2].abs().max() > 0


def test_neighbours_are_those_of_the_cpu():
    vectors = torch.nn.functional.normalize(torch.randn(5000, 64)).numpy()
    found, exact = (nearest(vectors[:50], vectors, 3000, device) for device in (torch.device("cuda"), None))
    np.testing.assert_allclose(found[0], exact[0], atol=1e-5)
    assert found[1][:, 0].tolist() == list(range(50))
