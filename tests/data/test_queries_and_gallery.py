"""DATA that says who searches whom, and DATA with boxes."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

import kspd_retrieval as kr
from kspd_retrieval._data import read_data
from kspd_retrieval._workflows.embed import embed
from tests import layouts
from tests.photographs import TINY, TINY_KSPD, lookalike, picture, words

# A class, its part, and a camera. Classes 0 and 1 train.
PARTS = ["query", "query", "gallery", "gallery", "gallery"]
IMAGES = [(n // 5, "train" if n < 10 else PARTS[n % 5], n % 2) for n in range(25)]


def save(file, n):
    file.parent.mkdir(parents=True, exist_ok=True)
    lookalike(IMAGES[n][0] % 4, n).save(file)
    return file


def as_folders(root):
    for n, (label, part, _) in enumerate(IMAGES):
        save(root / part / f"id{label}" / f"{n}.png", n)
    return root


def as_table(root, header, cells):
    rows = [f"{save(root / f'{n}.png', n).name},id{label},{cells(part)}" for n, (label, part, _) in enumerate(IMAGES)]
    (root / "t.csv").write_text("\n".join([f"path,label,{header}", *rows]))
    return root / "t.csv"


def as_splits(root):
    return as_table(root, "split", str)


def as_flags(root):
    flags = {"train": "train,,", "query": "validation,True,False", "gallery": "validation,False,True"}
    return as_table(root, "split,is_query,is_gallery", flags.get)


def as_in_shop(root):
    rows = [f"img/{save(root / f'Img/img/{n}.png', n).name}   id{c} {part}" for n, (c, part, _) in enumerate(IMAGES)]
    (root / "Eval").mkdir()
    (root / "Eval/list_eval_partition.txt").write_text("\n".join(["25", "image_name item_id evaluation_status", *rows]))
    return root


@pytest.mark.parametrize("form", [as_folders, as_splits, as_flags, as_in_shop])
def test_the_queries_search_the_gallery_in_evaluation_and_in_training(form, model_folder, tmp_path):
    data, plain = form(tmp_path / "data"), as_folders(tmp_path / "plain")
    expected = kr.evaluate(model_folder, plain / "query", plain / "gallery")
    found = kr.evaluate(model_folder, data)
    assert (found["queries"], {name: found[name] for name in expected}) == (6, pytest.approx(expected))
    assert kr.evaluate(model_folder, data, protocol="unseen") == found
    metrics = kr.train("cpu", TINY_KSPD | {"train.epochs": 0}, out=tmp_path / "run", data=data)
    assert metrics == pytest.approx(kr.evaluate(tmp_path / "run", data))
    assert len(read_data(data, "gallery").samples) == 9


def test_compare_measures_the_queries(kspd, tmp_path):
    settings = words(TINY | {"train.epochs": 0, "model.stages": 1, "train.whitening": 4})
    command = (
        "compare",
        as_flags(tmp_path / "data"),
        *settings,
        "--pools",
        "avg",
        "--seeds",
        1,
        "--out",
        tmp_path / "out",
    )
    assert "recall@10" in json.loads(kspd(*command, "--json")[1])[0]
    (trial,) = (tmp_path / "out/trials").glob("*seed*")
    assert sum(value is not None for value in json.loads(trial.read_text())["outcomes"]["recall@1"]) == 6


def test_market_s_protocol_leaves_out_junk_and_the_query_s_own_camera(model_folder, tmp_path):
    folders = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
    for n, (label, part, camera) in enumerate(IMAGES):
        save(tmp_path / "market" / folders[part] / f"{label + 1:04}_c{camera + 1}s1_{n:06}_00.png", n)
    save(tmp_path / "market/bounding_box_test/-1_c1s1_000001_00.png", 10)  # It would be query 10's first match.
    save(tmp_path / "market/bounding_box_test/0000_c1s1_000001_00.png", 3)
    embed(model_folder, tmp_path / "market", tmp_path / "all.npz", None, "cpu")
    with np.load(tmp_path / "all.npz") as arrays:
        vectors = dict(zip(arrays["paths"].tolist(), arrays["embeddings"], strict=True))
    firsts, precisions = [], []
    for query in (tmp_path / "market/query").iterdir():
        files = [f for f in (tmp_path / "market/bounding_box_test").glob("0*") if f.name[:7] != query.name[:7]]
        right, scores = (
            [f.name[:4] == query.name[:4] for f in files],
            [vectors[str(f)] @ vectors[str(query)] for f in files],
        )
        firsts.append(right[np.argmax(scores)])
        precisions.append(average_precision_score(right, scores))
    metrics = kr.evaluate(model_folder, tmp_path / "market")
    assert (metrics["recall@1"], metrics["map"]) == pytest.approx((np.mean(firsts), np.mean(precisions)))
    assert 0 < metrics["map"] < 1


def test_stanford_cars_as_it_can_be_had_today(tmp_path):
    root = layouts.cars(tmp_path / "cars")
    tidy = [(sample.path.name, sample.label, sample.split) for sample in read_data(root).samples]
    for name, outer in {"cars_train": "cars_train", "cars_test": "cars_test", "devkit": "car_devkit"}.items():
        (root / name).rename(root / "moving")
        (root / outer).mkdir()
        (root / "moving").rename(root / outer / name)
    samples = read_data(root).samples
    assert [(sample.path.name, sample.label, sample.split) for sample in samples if sample.path.is_file()] == tidy
    next(root.rglob("cars_test_annos_withlabels.mat")).unlink()
    assert "no test split" in read_data(root).notes[0]
    shutil.rmtree(root / "car_devkit")
    (root / "cars_annos.mat").touch()
    with pytest.raises(kr.KSPDError, match="devkit"):
        read_data(root)


@pytest.fixture
def shelves(tmp_path):
    """Six photographs with three classes side by side, and the same boxes as files of their own."""
    rows = ["path,label,x_1,x_2,y_1,y_2"]
    for shelf in range(6):
        whole = Image.new("RGB", (260, 90))
        for number in range(3):
            whole.paste(picture(number, shelf), (90 * number, 10))
            (tmp_path / f"crops/class{number}").mkdir(parents=True, exist_ok=True)
            picture(number, shelf).save(tmp_path / f"crops/class{number}/{shelf}.png")
            rows.append(f"{shelf}.png,class{number},{90 * number},{90 * number + 80}.0,10,82")
        whole.save(tmp_path / f"{shelf}.png")
    (tmp_path / "boxes.csv").write_text("\n".join(rows))
    return tmp_path / "boxes.csv"


def test_boxes_train_and_measure_as_their_crops_do(shelves, model_folder, tmp_path):
    assert kr.evaluate(model_folder, shelves) == pytest.approx(kr.evaluate(model_folder, tmp_path / "crops"))
    kr.train("cpu", TINY_KSPD | {"data.augment": "crop"}, out=tmp_path / "run", data=shelves)
    assert kr.evaluate(tmp_path / "run", tmp_path / "crops")["top1"] == 1


@pytest.mark.parametrize("store", ["folder", "vectors", "milvus"])
def test_boxes_are_indexed_found_and_removed(store, shelves, run, request, tmp_path):
    place, data = request.getfixturevalue("milvus").new_address() if store == "milvus" else tmp_path / "index", shelves
    if store == "vectors":
        embed(run, shelves, data := tmp_path / "boxes.npz", None, "cpu")
    index = kr.Index.build(place, data, run)
    match = index.query(picture(1, 4), rerank="patches").matches[0]
    assert (match.path, match.box, match.label) == (str(tmp_path / "4.png"), (90, 10, 170, 82), "class1")
    assert match.score == pytest.approx(1, abs=1e-4)
    assert index.add(shelves).added == 0
    shelves.write_text(shelves.read_text().replace("0.png,class0,0,", "0.png,class0,5,"))
    changes = index.add(shelves, prune=True)
    assert (changes.added, changes.removed, index.remove(tmp_path / "4.png"), len(index)) == (1, 1, 3, 15)


@pytest.mark.parametrize(("box", "message"), [("0.1,0.2,0.5,0.9", "not in fractions"), ("1,2,,4", "four numbers")])
def test_a_wrong_box_is_explained(box, message, tmp_path):
    (tmp_path / "t.csv").write_text(f"filename,class,xmin,ymin,xmax,ymax\na.png,cat,{box}")
    with pytest.raises(kr.KSPDError, match=message):
        read_data(tmp_path / "t.csv")
    (tmp_path / "t.csv").write_text(f"filename,class,xmin,ymin,xmax,ymax\na.png,cat,{box}\nb.png,cat,0,0,9,9")
    assert [sample.path.name for sample in read_data(tmp_path / "t.csv").samples] == ["b.png#xywh=0,0,9,9"]
    (tmp_path / "t.csv").write_text(f"path,label,xmin,ymin,xmax,ymax\na.png,cat,{box}")
    with pytest.raises(kr.KSPDError, match=message):
        read_data(tmp_path / "t.csv")
