"""What earlier releases wrote must open whole. Never write a folder of stored/ again: add one for a new format.

python -m tests.release.test_stored /tmp/kspd && mv /tmp/kspd tests/release/stored/VERSION
"""

import errno
import io
import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

import kspd_retrieval as kr
from kspd_retrieval._index import BrowsableIndex
from kspd_retrieval._index.milvus.client import Client, Partition
from kspd_retrieval._index.milvus.schema import FACT_ROWS, IMAGE_ROWS
from kspd_retrieval._matching import Keypoints, align
from kspd_retrieval._search import keypoints_of_query, keypoints_to_store
from kspd_retrieval._training import load_recipe
from kspd_retrieval._training.checkpoints import load_checkpoint
from kspd_retrieval._workflows.demo_pictures import FLAVOURS, in_a_shop, pack_shot
from kspd_retrieval._workflows.embed import embed
from tests.milvus import MilvusLite
from tests.photographs import TINY, picture, write_classes, write_picture
from tests.serving import Server, jpeg

RELEASES = sorted(Path(__file__).with_name("stored").glob("*"))
PARTITIONS = {"images": IMAGE_ROWS, "facts": FACT_ROWS}
SMALLEST = {"model.backbone": "test_efficientnet", "model.pool_options.reduce_to": 6, "model.embed_dim": 8}


def answer(index):
    return [[m.id, Path(m.path).name, m.label, dict(m.meta), m.score] for m in index.query(picture(1, 9), 99).matches]


def names(index):
    results = index.search(np.random.default_rng(0).normal(size=(12, 8)).astype("float32"))
    return [[result.label, round(result.probability, 5), result.known] for result in results]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_an_index_answers_as_it_did_and_can_be_changed(stored):
    index, expected = kr.Index.open(stored / "index"), json.loads((stored / "answer.json").read_text())
    assert answer(index) == [[*match[:-1], pytest.approx(match[-1], abs=2e-3)] for match in expected]
    assert all(Path(match.path).is_relative_to(stored) for match in index.query(picture(0, 0), 99).matches)
    assert index.add(write_picture(stored / "new.png", 2)).added == 1
    index.rebuild(preset="exact")
    assert len(index) == len(expected) + 1


@pytest.mark.parametrize("stored", RELEASES[1:], ids=lambda folder: folder.name, indirect=True)
def test_an_index_names_queries_as_it_did(stored):
    expected = json.loads((stored / "names.json").read_text())
    assert names(kr.Index.open(stored / "index")) == [pytest.approx(name, abs=2e-3) for name in expected]


def test_a_model_gives_the_embeddings_that_it_gave(stored):
    embed(stored / "run", stored / "photos", stored / "now.npz", None, "cpu")
    with np.load(stored / "photos.npz") as then, np.load(stored / "now.npz") as now:
        np.testing.assert_allclose(now["embeddings"], then["embeddings"], atol=2e-3)
        assert now["fingerprint"] == then["fingerprint"]
    assert len(kr.Index.build(stored / "again", stored / "photos.npz", stored / "run")) == 8
    assert kr.load_model(stored / "run").classes == ["class0", "class1"]


def test_a_run_resumes_from_its_recipe_and_checkpoint(stored, monkeypatch):
    monkeypatch.chdir(stored)
    weights = (stored / "run/model/model.safetensors").read_bytes()
    assert load_checkpoint(stored / "run/checkpoints/last.safetensors").progress.stage == 1
    assert load_recipe("run/recipe.toml").model.embed_dim == 8
    shutil.rmtree("run/model")
    kr.train("run/recipe.toml", {"data.root": "photos"}, out="run", resume=True)
    assert (stored / "run/model/model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("stored", RELEASES[1:], ids=lambda folder: folder.name, indirect=True)
def test_embeddings_keep_their_boxes(stored):
    index = kr.Index.build(stored / "boxed", stored / "boxes.npz", stored / "run")
    assert {match.box for match in index.query(picture(0, 0)).matches} == {(0, 0, 40, 72), (40, 0, 80, 72)}


def collection_of(stored, milvus):
    """Put a release's entities into a new collection, and return its address."""
    client, partitions = Client(milvus.new_address()), json.loads((stored / "milvus.json").read_text())
    client.create(SMALLEST["model.embed_dim"], partitions, {"index_type": "FLAT"})
    for partition, entities in partitions.items():
        client.write("upsert", partition, data=entities)
    client.read("query", [], "row >= 0", ["row"])  # This waits for the writes.
    return client.address


@pytest.mark.parametrize("stored", RELEASES[1:], ids=lambda folder: folder.name, indirect=True)
def test_a_milvus_collection_answers_as_it_did_and_can_be_changed(stored, milvus):
    index = BrowsableIndex.open(collection_of(stored, milvus), model=stored / "run")
    expected = json.loads((stored / "answer.json").read_text())
    assert answer(index) == [[*match[:-1], pytest.approx(match[-1], abs=2e-3)] for match in expected]
    assert names(index) == [pytest.approx(name, abs=2e-3) for name in json.loads((stored / "names.json").read_text())]
    assert [match.id for match in index.query(picture(1, 9), where={"price": "1.50"}).matches] == ["sku-1"]
    assert Image.open(io.BytesIO(index.image("copy"))).size == (80, 72)
    assert index.remove(id="sku-0", label="late") == 2
    assert index.info()["labels"] == 3


def test_a_correction_from_before_the_migration_is_not_undone(stored):
    index = kr.Index.open(stored / "index")
    (stored / "photos/class0/0.jpg").rename(stored / "photos/class1/refiled.jpg")
    index.add(stored / "photos")
    labels = {"/".join(path.parts[-2:]): match.label for path, match in matches_by_path(index).items()}
    assert labels["class1/3.jpg"] == "late"
    assert labels["class1/refiled.jpg"] == "class1"


def test_labels_of_an_earlier_format_are_brought_to_normal_form(tmp_path):
    stored = shutil.copytree(RELEASES[1], tmp_path / "stored")
    with closing(sqlite3.connect(stored / "index/catalogue.sqlite")) as connection, connection:
        odd = {"sku-0": "Pink\u00a0Lady", "sku-1": "Pink Lady\0", "sku-3": "Pink Lady"}
        connection.executemany("UPDATE items SET label = ?2 WHERE id = ?1", odd.items())
    assert kr.Index.open(stored / "index").remove(label="Pink Lady") == 3


def test_an_index_that_cannot_be_written_answers_as_it_did(stored, monkeypatch):
    acquire, before = FileLock.acquire, (stored / "index/catalogue.sqlite").read_bytes()

    def acquire_elsewhere(lock, *arguments, **options):
        if Path(lock.lock_file).is_relative_to(stored):
            raise OSError(errno.EROFS, "Read-only file system")
        return acquire(lock, *arguments, **options)

    monkeypatch.setattr(FileLock, "acquire", acquire_elsewhere)
    expected = json.loads((stored / "answer.json").read_text())
    assert [match[:-1] for match in answer(kr.Index.open(stored / "index"))] == [match[:-1] for match in expected]
    assert (stored / "index/catalogue.sqlite").read_bytes() == before


@pytest.mark.parametrize("stored", RELEASES[2:], ids=lambda folder: folder.name, indirect=True)
def test_classes_history_and_an_export_open_whole(stored, monkeypatch):
    with closing(sqlite3.connect(stored / "index/queries.sqlite")) as connection:
        (then,) = connection.execute("SELECT time FROM queries").fetchone()
    monkeypatch.setattr("time.time", lambda: then + 60)  # The history is kept for 30 days.
    index = kr.Index.open(stored / "index")
    exported = kr.Index.build(stored / "again", stored / "export", stored / "run")
    for each in (index, exported):
        assert each.query(picture(0, 0), label="former").meta == {"aisle": "7"}
    assert {match[0] for match in answer(exported)} == {match[0] for match in answer(index)}
    index.undo(next(change["id"] for change in index.history() if change["action"] == "remove"))
    assert "sku-2" in {match[0] for match in answer(index)}


@pytest.mark.parametrize("stored", RELEASES[2:], ids=lambda folder: folder.name, indirect=True)
def test_keypoints_still_find_their_object(stored):
    kept = Keypoints.unpack((stored / "keypoints.bin").read_bytes())
    assert align(keypoints_of_query(in_a_shop(FLAVOURS[0], 1)), kept).support > 0.2


@pytest.mark.parametrize("stored", RELEASES[2:], ids=lambda folder: folder.name, indirect=True)
def test_kept_queries_are_still_listed(stored):
    pytest.importorskip("fastapi")
    from kspd_retrieval._server.kept import KeptQueries

    queries = KeptQueries(stored / "index/queries.sqlite", None)
    assert [
        [Image.open(io.BytesIO(queries.pictures([each.id])[each.id][0])).size for each in group]
        for group in queries.groups()
    ] == [[(80, 72)]]


def matches_by_path(index):
    return {Path(match.path): match for match in index.query(picture(0, 0), 99).matches}


def store_collection(index, file):
    """Its entities, since Milvus's own files are not ours to keep stable."""
    fields = ["row", "vector", "tags", "id", "label", "details", "picture"]
    with tempfile.TemporaryDirectory() as scratch, MilvusLite(Path(scratch)) as milvus:
        index.copy(address := milvus.new_address(), preset="exact")
        partitions = {name: Partition(Client(address), [name], rows, dim=8) for name, rows in PARTITIONS.items()}
        entities = {name: list(map(dict, partition.scan("", fields))) for name, partition in partitions.items()}
    file.write_text(json.dumps(entities, default=lambda value: np.asarray(value).tolist()) + "\n")


def store(folder):
    photos = write_classes(folder / "photos", 2, 4)
    kr.train(
        "cpu",
        TINY | SMALLEST | {"data.root": photos, "data.val_fraction": 0.25, "train.epochs": 0, "train.head_epochs": 1},
        out=folder / "run",
    )
    (folder / "run/report.html").unlink()
    embed(folder / "run", photos, folder / "photos.npz", None, "cpu")
    rows = [f"photos/class{n % 2}/{n // 2}.jpg,class{n % 2},sku-{n},{n}.50" for n in range(6)]
    (folder / "table.csv").write_text("\n".join(["path,label,id,price", *rows]))
    # One removal and one addition lie outside the snapshot.
    index = kr.Index.build(folder / "index", folder / "table.csv", folder / "run", preset="hnsw")
    index.remove(id="sku-2")
    index.add(photos / "class1/3.jpg", label="late")
    index.add_image(picture(3, 0), "taught", id="copy")
    index.set_classes({"class0": {"aisle": "7"}})
    index.rename("class0", "former"), index.rename("former", "class0")
    index.close()  # It finishes any calibration that is due.
    index = kr.Index.open(folder / "index")
    (folder / "answer.json").write_text(json.dumps(answer(index)) + "\n")
    (folder / "names.json").write_text(json.dumps(names(index)) + "\n")
    store_collection(index, folder / "milvus.json")
    boxes = [f"photos/class0/0.jpg,{left},0,{left + 40},72" for left in (0, 40)]
    (folder / "boxes.csv").write_text("\n".join(["path,xmin,ymin,xmax,ymax", *boxes]))
    embed(folder / "run", folder / "boxes.csv", folder / "boxes.npz", None, "cpu")
    index.export(folder / "export")
    shutil.rmtree(folder / "export/model")  # It is the run's.
    (folder / "keypoints.bin").write_bytes(keypoints_to_store(pack_shot(FLAVOURS[0])))
    with Server(folder / "index", "--keep-queries", 365) as server:
        server.query(jpeg(5))
    with closing(sqlite3.connect(folder / "index/queries.sqlite")) as connection, connection:
        connection.execute("UPDATE queries SET expires = 1e12, is_sampled = 1")


if __name__ == "__main__":
    store(Path(sys.argv[1]).absolute())
