"""A month of a shop's catalogue, through the public interface alone, beside a plain dictionary."""

import csv
import shutil

import numpy as np
import pytest

import kspd_retrieval as kr
from tests.photographs import TINY, picture, write_classes


def contents(index):
    matches = index.search(np.ones((1, index.info()["dim"])), 1000)[0].matches
    return {match.id: (match.label, dict(match.meta)) for match in matches}


def columns(index):
    return {each["label"]: each["meta"] for each in index.classes()}


@pytest.mark.slow
def test_a_month(new_place, run, tmp_path):
    catalogue = write_classes(tmp_path / "catalogue", 15, 1)
    products = {f"class{n}": {"price": f"{n}.50", "brand": "Grove" if n < 5 else 'Øst, "hill"'} for n in range(15)}
    with (tmp_path / "products.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([["label", "price", "brand"], *([k, *v.values()] for k, v in products.items())])
    index = kr.Index.build(new_place(), catalogue, run)
    index.set_classes(tmp_path / "products.csv")
    images = contents(index)
    assert sorted(label for label, _ in images.values()) == sorted(products)

    def check(index):
        assert (contents(index), columns(index)) == (images, products)

    def relabelled(old, new):
        return {id: (new if label == old else label, meta) for id, (label, meta) in images.items()}

    for n in range(15):
        for day in range(1 + (n % 2)):
            meta = {"scene": f"{n}-{day}"}
            images[index.add_image(picture(n, 50 + day), f"class{n}", meta=meta)] = f"class{n}", meta
    wrong = index.add_image(picture(3, 60), "class4", id="@till", meta={"path": "-till 2"})
    index.relabel(wrong, "class3")
    images[wrong] = "class3", {"path": "-till 2"}

    index.rename("class0", "=1+1")
    images, products["=1+1"] = relabelled("class0", "=1+1"), products.pop("class0")
    index.rename("class1", "class2")
    images = relabelled("class1", "class2")
    del products["class1"]
    index.remove(label="class13")
    index.undo()
    index.remove(label="class14")
    images = {id: image for id, image in images.items() if image[0] != "class14"}
    check(index)

    changes = index.add(catalogue)
    assert (changes.added, changes.updated, changes.conflicts) == (0, 0, [])
    check(index)

    first = index.info()["fingerprint"]
    assert index.retrain(
        "cpu", TINY | {"train.epochs": 0, "train.head_epochs": 0, "data.views": 2, "model.embed_dim": 64}
    )["promoted"]
    assert index.info()["fingerprint"] != first
    images[index.add_image(picture(5, 70), "class5")] = "class5", {}
    check(index)
    index.rollback()
    assert index.info()["fingerprint"] == first
    check(index)

    index.export(tmp_path / "export")
    shutil.rmtree(catalogue)
    moved = shutil.move(tmp_path / "export", tmp_path / "elsewhere")
    again = kr.Index.build(new_place(), moved, moved / "model")
    check(again)
    result = again.query(picture(0, 50), where={"brand": "Grove"})
    assert (result.label, result.meta) == ("=1+1", products["=1+1"])
    assert again.evaluate(write_classes(tmp_path / "old-names", 2, 2, seed=9))["unknown"] == 0
