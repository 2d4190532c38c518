"""Keeping a catalogue over HTTP: classes, history, export, kept queries, vectors and retraining."""

import io
import sqlite3
import time
import zipfile
from contextlib import closing

import pytest
from PIL import Image

import kspd_retrieval as kr
from kspd_retrieval._index import BrowsableIndex, Embedding
from kspd_retrieval._server import kept
from tests.index.vectors import vectors_of
from tests.photographs import picture
from tests.serving import AUTHORIZED, Server, jpeg


def test_a_catalogue_is_kept_over_http(folder):
    with Server(folder, "--keep-queries", 1) as server:
        http = server.http
        refused = http.put("/v1/classes", files={"table": ("p.csv", b"label,price\na,1\na,2")})
        assert (refused.status_code, refused.json()["detail"][:18]) == (422, "The table, line 3 ")
        assert http.put("/v1/classes", files={"table": ("p.csv", b"label,price\nclass0,1")}).json() == {"count": 1}
        changed = http.patch("/v1/classes/class0", json={"label": "a/b", "meta": {"size": "L"}}).json()
        assert (changed["label"], changed["count"], changed["former_labels"]) == ("a/b", 9, ["class0"])
        assert http.patch("/v1/classes/a/b", json={"lable": "c"}).status_code == 422
        answer = server.query(jpeg(0, 3), where="size=L").json()
        assert (answer["label"], answer["meta"]) == ("a/b", {"price": "1", "size": "L"})

        assert http.delete("/v1/classes/class1").json() == {"count": 9}
        last = http.get("/v1/history").json()["changes"][0]
        assert (last["action"], last["origin"]) == ("remove", "HTTP from 127.0.0.1")
        assert http.post("/v1/undo", json={"change": last["id"]}).json()["undone"]
        with zipfile.ZipFile(io.BytesIO(http.get("/v1/export").content)) as archive:
            assert sum(name.endswith(".jpg") for name in archive.namelist()) == 36

        for number, seed in ((7, 0), (7, 1), (7, 2)):
            server.query(jpeg(number, seed))
        group = http.get("/v1/queries", params={"everything": True}).json()["groups"][0]
        ids = [query["id"] for query in group][:3]
        assert Image.open(io.BytesIO(http.get(f"/v1/queries/{ids[0]}").content)).size == (80, 72)
        assert len(http.post("/v1/queries/label", json={"ids": ids, "label": "new"}).json()["images"]) == 3
        assert server.query(jpeg(7, 3)).json()["label"] == "new"
        assert ids[0] not in http.get("/v1/queries", params={"everything": True}).text
        assert http.post("/v1/undo", json={}).json()["images"] == 3
        assert ids[0] in http.get("/v1/queries", params={"everything": True}).text
        assert [http.request(method, f"/v1/queries/{ids[0]}").status_code for method in ("DELETE", "GET")] == [204, 404]
        assert "Traceback" not in server.log


def test_no_query_is_kept_by_default(server, shared_folder):
    server.query(jpeg(7))
    assert server.http.get("/v1/queries", headers=AUTHORIZED).json() == {"days": None, "total": 0, "groups": []}
    assert not (shared_folder / "queries.sqlite").exists()


def test_kept_queries_are_grouped_bounded_and_expire_without_their_exif(tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[271] = "a secret camera"
    picture(0, 0).save(photo := io.BytesIO(), "JPEG", exif=exif)
    queries = kept.KeptQueries(tmp_path / "queries.sqlite", 2)

    def keep(number, known=False):
        queries.keep(
            photo.getvalue(), Embedding("a", vectors_of([number])[0]), kr.Result([], str(number), 1, 1, known, [])
        )

    monkeypatch.setattr(kept, "SAMPLED_SHARE", 0)
    for number in (1, 2, 1):
        keep(number)
    keep(3, known=True)
    assert [[each.label for each in group] for group in queries.groups()] == [["1", "1"], ["2"]]
    assert b"secret" not in queries.file.read_bytes()

    monkeypatch.setattr(kept, "MOST_BYTES", 30_000)
    for number in range(20):
        keep(number)
    left = [int(each.label) for group in queries.groups() for each in group]
    assert 2 < len(left) < 16 and sorted(left) == list(range(20 - len(left), 20))

    later = time.time() + 2.1 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    kept.KeptQueries(queries.file, None)
    with closing(sqlite3.connect(queries.file)) as connection:
        assert connection.execute("SELECT COUNT(*) FROM queries").fetchone() == (0,)


def test_labels_for_the_sampled_queries_calibrate_and_those_for_the_doubtful_only_teach(folder):
    with BrowsableIndex.open(folder) as index:
        for number in range(4):
            index.teach_queries([jpeg(number, 100 + seed) for seed in range(3)], [], f"class{number}")
        before = index.info()["expected"]["images"]
        for number in range(4):
            photos = [jpeg(number, 200 + seed) for seed in range(10)]
            index.teach_queries(photos, photos, f"class{number}")
    assert before != kr.Index.open(folder).info()["expected"]["images"] == 40


@pytest.mark.slow
def test_an_index_with_no_model_is_served_by_vector(tmp_path):
    kr.Index.build(tmp_path / "index", vectors_of(range(20)))
    with Server(tmp_path / "index") as server:
        answers = server.http.post("/v1/search", json={"vectors": vectors_of([4]).tolist(), "k": 1}).json()
        assert answers[0]["matches"][0]["id"] == "4"
        assert server.http.post("/v1/search", json={"vectors": [[1, 2]]}).status_code == 422
        assert (server.query(jpeg(0)).status_code, server.http.get("/healthz").status_code) == (422, 200)


@pytest.mark.slow
def test_the_server_answers_and_learns_throughout_a_retraining_and_a_rollback(built, milvus, lookalikes, model_folder):
    address = milvus.new_address()
    kr.Index.build(address, lookalikes, model_folder, split="train").calibrate(lookalikes / "test")
    with Server(address, "--model", model_folder) as server:
        http, taught = server.http, 0
        fingerprints = [http.get("/v1/info").json()["fingerprint"]]
        for action in ("retrain", "rollback"):
            assert http.post(f"/v1/{action}", json={}).status_code == 202
            assert http.post("/v1/rollback").status_code == 409
            assert server.add(jpeg(taught := taught + 1), label="meanwhile").status_code == 201
            while (job := http.get("/v1/job").json())["state"] == "running":
                assert (answer := server.query(jpeg(taught))).status_code == 200, answer.text
                assert answer.json()["matches"][0]["label"] == "meanwhile"
                time.sleep(0.2)
            assert job["state"] == "done", server.log
            fingerprints.append(http.get("/v1/info").json()["fingerprint"])
        assert fingerprints[0] == fingerprints[2] != fingerprints[1]
        assert http.get("/v1/info").json()["count"] == 34
