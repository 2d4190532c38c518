"""Stored embeddings of a plain backbone under the head `tuned` stay usable.

embedded/resnet18-tuned.npz is what `kspd embed resnet18` of release 0.2.0 wrote for stored/0.2.0/photos. Never write
it again.
"""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import kspd_retrieval as kr
from kspd_retrieval._models import fingerprint

EMBEDDINGS = Path(__file__).parent / "embedded/resnet18-tuned.npz"
QUERY = Path(__file__).parent / "stored/0.2.0/photos/class1/2.jpg"

pytestmark = pytest.mark.usefixtures("pretrained")


def assert_finds_its_own_embedding(index):
    (best,) = index.query(QUERY, 1).matches
    assert Path(best.path).parts[-2:] == QUERY.parts[-2:]
    assert best.score == pytest.approx(1, abs=1e-3)


def test_the_backbone_s_name_builds_an_index_from_them(tmp_path):
    assert_finds_its_own_embedding(kr.Index.build(tmp_path / "index", EMBEDDINGS, "resnet18"))


def test_the_backbone_s_name_opens_their_index_in_milvus(milvus):
    address = milvus.new_address()
    kr.Index.build(address, EMBEDDINGS, "resnet18")
    assert_finds_its_own_embedding(kr.Index.open(address, model="resnet18"))


def test_another_model_is_refused(model_folder, tmp_path):
    with pytest.raises(kr.KSPDError, match="another model"):
        kr.Index.build(tmp_path / "index", EMBEDDINGS, model_folder)


def test_swap_pool_with_the_seed_0_makes_the_model_that_wrote_them():
    backbone = timm.create_model("resnet18", pretrained=True).eval()
    torch.manual_seed(0)
    model = kr.swap_pool(backbone, head="tuned", num_classes=0)
    with np.load(EMBEDDINGS) as stored:
        assert fingerprint(model) == stored["fingerprint"]
