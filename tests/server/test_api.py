import base64
import io
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from PIL import Image

import kspd_retrieval as kr
from kspd_retrieval._index.folder.store import WRITE_LOCK, locked
from tests.serving import AUTHORIZED, Server, jpeg


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({"k": 3, "where": "store=south"}, {"k": 3, "where": {"store": "south"}}),
        ({"where": ["label=class0", "label=class3"]}, {"label": ["class0", "class3"]}),
        ({"where": '{"store": ["south"]}'}, {"where": {"store": "south"}}),
        ({"box": "5,5,50,60", "one_per_label": "true"}, {"box": (5, 5, 50, 60), "one_per_label": True}),
    ],
)
def test_a_query_gets_what_the_library_gives(server, shared_folder, fields, options):
    answer, expected = (
        server.query(jpeg(1, 50), **fields).json(),
        kr.Index.open(shared_folder).query(jpeg(1, 50), **options),
    )
    assert (answer["query"], answer["label"], answer["known"]) == ("query.jpg", expected.label, expected.known)
    assert answer["probability"] == pytest.approx(expected.probability, abs=1e-3)
    assert [c["label"] for c in answer["candidates"]] == [c.label for c in expected.candidates]
    assert [m["score"] for m in answer["matches"]] == pytest.approx([m.score for m in expected.matches], abs=1e-3)
    assert answer["matches"][0]["meta"] == expected.matches[0].meta
    assert {m["path"] for m in answer["matches"]} <= {f"{n}.jpg" for n in range(9)}


def test_requests_that_arrive_together_share_a_batch_and_keep_their_own_answers(server):
    def ask(n):
        if n % 8 == 7:
            return server.query(b"no image") if n % 16 == 7 else server.query(jpeg(0), where="absent=1")
        return server.query(jpeg(n % 4, n), k=1 + n % 3)

    images, batches = server.metric("kspd_batch_size_sum"), server.metric("kspd_batch_size_count")
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(ask, range(96)))
    for n, response in enumerate(responses):
        assert response.status_code == (422 if n % 8 == 7 else 200)
        assert n % 8 == 7 or (response.json()["label"], len(response.json()["matches"])) == (f"class{n % 4}", 1 + n % 3)
    assert server.metric("kspd_batch_size_sum") - images == 90 > server.metric("kspd_batch_size_count") - batches
    assert server.metric('kspd_requests_total{method="POST",route="/v1/query",status="422"}') >= 12


def test_teaching_correcting_and_removing(server):
    id, label = "../a b/<i>?#%.jpg", "<b>車</b>"
    added = server.add(jpeg(7), label=label, id=id, meta=["store=east"])
    assert (added.status_code, added.json()["id"]) == (201, id)
    answer = server.query(jpeg(7), where="store=east").json()
    assert (answer["label"], [match["id"] for match in answer["matches"]]) == (label, [id])
    path = f"/v1/images/{quote(id, safe='')}"
    assert Image.open(io.BytesIO(server.http.get(path).content)).size == (80, 72)
    assert server.http.patch(path, json={"label": " other "}, headers=AUTHORIZED).json()["label"] == "other"
    assert server.query(jpeg(7)).json()["label"] == "other"
    changed = server.http.patch(path, json={"meta": {"store": None, "aisle": "3"}}).json()
    assert (changed["label"], changed["meta"]) == ("other", {"aisle": "3"})
    assert [server.http.patch(path, json=body).status_code for body in ({"lable": "x"}, {})] == [422, 422]
    assert [server.http.delete(path, headers=AUTHORIZED).status_code for _ in range(2)] == [200, 404]
    assert [server.add(jpeg(7), id=id).status_code for id in ("a\nb", "..")] == [422, 422]
    assert server.http.get("/v1/info").json()["count"] == 36


def test_browsing(server, shared_folder):
    get = server.http.get
    assert get("/v1/info").json() == kr.Index.open(shared_folder).info()
    found = get("/v1/classes", params={"search": "CLASS", "offset": 1, "limit": 2}).json()
    assert (found["total"], [(c["label"], c["count"]) for c in found["classes"]]) == (4, [("class1", 9), ("class2", 9)])
    first = get("/v1/images", params={"label": "class1", "limit": 5}).json()
    second = get("/v1/images", params={"label": "class1", "limit": 5, "after": first["next"]}).json()
    assert sorted(image["path"] for image in first["images"] + second["images"]) == [f"{n}.jpg" for n in range(9)]
    assert (second["next"], found["classes"][0]["image"]) == (None, first["images"][0]["id"])
    assert (get("/v1/columns").json(), get("/v1/columns/store").json()) == (["store"], ["north", "south"])


def test_an_explanation_is_two_large_pictures(server):
    id = server.query(jpeg(1)).json()["matches"][0]["id"]
    lit = server.http.post("/v1/explain", files={"image": jpeg(1)}, data={"id": id}).json()
    for uri in (lit["query"], lit["match"]):
        assert Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).size == (640, 640)


@pytest.mark.parametrize(
    ("content", "fields", "message"),
    [
        (b"%PDF-1.4", {}, "not a JPEG"),
        (b"", {}, "not a JPEG"),
        (jpeg(0)[:900], {}, "truncated"),
        (jpeg(0), {"k": 0}, "k: Input should be greater"),
        (jpeg(0), {"box": "1,2,3"}, "LEFT,TOP,RIGHT,BOTTOM"),
        (jpeg(0), {"box": "500,500,600,600"}, "holds none of this 80 x 72"),
        (jpeg(0), {"wehre": "store=north"}, "Did you mean 'where'"),
        (jpeg(0), {"k": [1, 2]}, "more than once"),
        (jpeg(0), {"where": "north"}, "COLUMN=VALUE"),
        (jpeg(0), {"where": json.dumps({"store": "\ud800"})}, "COLUMN=VALUE"),
        (jpeg(0), {"where": "stoer=north"}, "Did you mean 'store'"),
    ],
    ids=range(11),
)
def test_a_mistake_gets_422_with_its_cause(server, content, fields, message):
    response = server.query(content, **fields)
    assert response.status_code == 422
    assert message in response.json()["detail"]


@pytest.mark.slow
def test_changes_give_up_together_while_another_process_writes(server, shared_folder):
    with locked(shared_folder / WRITE_LOCK, 0), ThreadPoolExecutor(8) as pool:
        adds = [pool.submit(server.add, jpeg(n)) for n in range(8)]
        assert server.query(jpeg(0)).status_code == 200
        assert [add.result().status_code for add in adds] == [503] * 8


@pytest.mark.slow
def test_it_follows_other_processes_and_keeps_its_paths_to_itself(folder, run, model_folder, tmp_path):
    with Server(folder, "--model", run) as server:
        index = kr.Index.open(folder)
        id = index.add_image(jpeg(8), "from elsewhere")
        assert server.query(jpeg(8)).json()["label"] == "from elsewhere"
        index.rebuild(model_folder)
        assert server.add(jpeg(9), label="after").status_code == 201
        assert index.query(jpeg(9)).matches[0].score == pytest.approx(1, abs=1e-4)
        assert server.query(jpeg(8)).json()["matches"][0]["score"] == pytest.approx(1, abs=1e-4)

        for file in (folder / "added-images").iterdir():
            file.unlink()
        missing = [
            server.http.get(f"/v1/images/{id}"),
            server.http.post("/v1/explain", files={"image": jpeg(8)}, data={"id": id}),
        ]
        with sqlite3.connect(folder / "catalogue.sqlite") as catalogue:
            catalogue.execute("ALTER TABLE settings RENAME TO hidden")
        broken = [server.query(jpeg(0)), server.add(jpeg(0)), server.http.get("/healthz")]
        assert [response.status_code for response in missing + broken] == [404, 404, 503, 503, 503]
        assert not any(tmp_path.name in response.text for response in missing + broken)
        assert f"{folder} is damaged" in server.log
