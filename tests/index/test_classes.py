"""A class's columns and its former labels."""

import json

import pytest

import kspd_retrieval as kr
from kspd_retrieval._index import BrowsableIndex
from tests.index.vectors import vectors_of


@pytest.fixture
def products(place, write, model_folder, tmp_path):
    meta = [json.dumps({"brand": "own"} if n == 2 else {}) for n in range(21)]
    index = kr.Index.build(place, write(tmp_path / "v.npz", range(21), meta=meta), model_folder)
    index.set_classes({"label0": {"brand": "Grove", "price": 1.5}, "label1": {"brand": "own"}})
    return index


def labels_passing(index, **options):
    return sorted(match.label for match in index.search(vectors_of([0]), 99, **options)[0].matches)


def test_an_answer_carries_its_class_s_columns_and_a_filter_takes_the_image_s_or_the_class_s(products):
    assert [each.meta for each in products.search(vectors_of([0, 3]))] == [{"brand": "Grove", "price": "1.5"}, {}]
    assert labels_passing(products, where={"price": 1.5}) == ["label0"] * 3
    assert labels_passing(products, where={"brand": "own"}) == ["label1"] * 3 + ["label2"]
    assert labels_passing(products, where={"brand": "own", "price": 1.5}) == []
    with pytest.raises(kr.KSPDError, match="Did you mean 'price'"):
        labels_passing(products, where={"prize": 1})


def test_a_merged_class_keeps_its_own_columns_and_answers_to_the_former_label(products):
    products.rename("label0", "label1")
    assert products.classes()[0]["meta"] == {"brand": "own", "price": "1.5"}
    assert labels_passing(products, label="label0") == ["label1"] * 6
    products.set_classes({"label1": {"price": 3}, "label0": {"price": 2, "brand": ""}})
    assert products.classes()[0] == {"label": "label1", "count": 6, "meta": {"price": "3"}, "former_labels": ["label0"]}


@pytest.mark.parametrize(
    "text",
    [
        "label,price,name\nlabel0,007,'=Milk\nlater,2,\n",
        "\ufeffPrices in May\r\n\r\nprice;Label;name\r\n007; label0 ;=Milk\r\n2;later;\r\n007;label0;=Milk\r\n",
        "class\tprice\tname\nlabel0\t007\t=Milk\nlater\t2\n",
    ],
)
def test_a_table_as_people_save_it(text, kspd, index, tmp_path, caplog):
    (tmp_path / "products.csv").write_text(text, encoding="utf-8", newline="")
    status, printed, _ = kspd("index", "classes", tmp_path / "index", tmp_path / "products.csv", "--json")
    columns = {each["label"]: each["meta"] for each in json.loads(printed) if each["meta"]}
    assert (status, columns) == (0, {"label0": {"price": "007", "name": "=Milk"}, "later": {"price": "2"}})
    assert "No image has these labels yet" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sku,price\nlabel0,1\n", "--column label=NAME"),
        ("label,price\nlabel0,1\nlabel0,2\n", "line 3 lists 'label0' again"),
        ("label,price\nlabel0,1\n,2\n", "line 3 has no label"),
        ("label,price\nlabel0,\x1b[2J\n", "control character"),
    ],
)
def test_a_wrong_table_changes_nothing(text, cause, kspd, index, tmp_path):
    (tmp_path / "products.csv").write_text(text)
    status, _, said = kspd("index", "classes", tmp_path / "index", tmp_path / "products.csv")
    assert (status, cause in said, index.history()) == (2, True, [])


def test_the_labels_may_be_in_a_column_of_any_name(kspd, index, tmp_path):
    (tmp_path / "products.csv").write_text("sku,price\nlabel0,1.20\n")
    kspd("index", "classes", tmp_path / "index", tmp_path / "products.csv", "--column", "label=sku")
    assert kspd("index", "classes", tmp_path / "index")[1].splitlines()[1].split() == ["label0", "43", "1.20"]


def test_the_images_with_no_label_can_be_listed(products, place):
    index = BrowsableIndex(place)
    ids = [record.id for record in index.page("label2", -1, 9).records]
    index.correct(ids, {"label": None})
    assert sorted(record.id for record in index.page("", -1, 9).records) == sorted(ids)
