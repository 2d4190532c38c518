"""The commands that name queries, calibrate an index and measure it."""

import json
import re
import shutil
import subprocess
import sys

import pytest

import kspd_retrieval as kr
from tests.photographs import write_classes


@pytest.fixture
def index(photos, run, tmp_path):
    """Of the train split's first three classes, with a column."""
    files = sorted(photos.glob("train/class[012]/*"))
    rows = [f"{file},{file.parent.name},{'north' if n % 2 else 'a=b'}" for n, file in enumerate(files)]
    (tmp_path / "stock.csv").write_text("\n".join(["path,label,store", *rows]))
    kr.Index.build(tmp_path / "index", tmp_path / "stock.csv", run)
    return tmp_path / "index"


def test_a_query_takes_filters_and_boxes_and_leaves_itself_out(kspd, index, photos):
    query = photos / "train/class1/0.jpg"
    options = ["--where", "store=a=b", "--box", "0,0,80,72", "--box", "0,0,60,60", "--exclude-self", "-k", 99]
    answers = json.loads(kspd("index", "query", index, query, *options, "--json")[1])
    assert [answer["box"] for answer in answers] == [[0, 0, 80, 72], [0, 0, 60, 60]]
    for answer in answers:
        assert [match["meta"] for match in answer["matches"]] == [{"store": "a=b"}] * 8
        assert answer["candidates"][0] == {"label": "class1", "probability": answer["probability"], "meta": {}}
        assert isinstance(answer["known"], bool)
    assert "class1, with a probability of 99%" in kspd("index", "query", index, query)[1]
    status, _, err = kspd("index", "query", index, query, "--where", "north")
    assert status == 2 and "COLUMN=VALUE" in err


def test_an_index_calibrated_on_held_out_images_refuses_a_class_that_it_lacks(kspd, index, photos, tmp_path):
    held_out = write_classes(tmp_path / "held-out", 4, 10, seed=2)
    status, out, _ = kspd("index", "calibrate", index, held_out, "--precision", 0.95, "--json")
    assert (status, json.loads(out)["calibrated_on"]) == (0, "held-out images")
    found = json.loads(kspd("index", "evaluate", index, photos, "--json")[1])
    assert (found["queries"], found["unknown"], found["top1"], found["precision"]) == (12, 3, 1, 1)
    assert "unknown; the best guess" in kspd("index", "query", index, photos / "test/class3/0.jpg")[1]


def test_evaluate_searches_an_index_and_not_the_queries_themselves(kspd, index, tmp_path):
    swapped = write_classes(tmp_path / "swapped", 2, 3, seed=3)
    (swapped / "class0").rename(swapped / "class2")
    assert json.loads(kspd("evaluate", index, swapped, "--json")[1])["recall@1"] == 0.5


@pytest.mark.slow
def test_a_query_in_plain_text_needs_no_matplotlib(index, photos):
    words = ["index", "query", str(index), str(photos / "test/class0/0.jpg")]
    code = f"import sys; from kspd_retrieval._cli import main; main({words}); sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_evaluation_counts_the_strangers_that_got_a_label(kspd, index, photos, tmp_path):
    queries = shutil.copytree(photos / "test", tmp_path / "queries")
    (queries / "class1").rename(queries / "lookalike")  # The index takes these for class1.
    with kr.Index.open(index) as opened:
        answers = opened.query_many([*queries.glob("lookalike/*"), *queries.glob("class3/*")])
    accepted = sum(answer.known for answer in answers)
    assert accepted >= 3
    assert re.search(rf"wrongly given a label +{accepted}\n", kspd("index", "evaluate", index, queries)[1])
