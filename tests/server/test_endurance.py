"""Kills, generated requests, and a Milvus that goes away."""

import itertools
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

import kspd_retrieval as kr
from tests.launching import ENVIRONMENT, finish, start
from tests.milvus import MilvusLite
from tests.serving import TOKEN, Server, jpeg

pytestmark = pytest.mark.slow


def test_twenty_kills_lose_no_add_that_was_acknowledged(folder):
    acknowledged, numbers, delays = {}, itertools.count(), random.Random(0)

    def keep_adding(server, began):
        with suppress(httpx.TransportError):
            for n in numbers:
                response = server.add(jpeg(n % 9, n + 100), label=f"added{n % 9}")
                assert response.status_code == 201
                acknowledged[response.json()["id"]] = n
                began.set()

    for _ in range(20):
        with Server(folder) as server, ThreadPoolExecutor(4) as pool:
            began = threading.Event()
            clients = [pool.submit(keep_adding, server, began) for _ in range(4)]
            began.wait(60)
            time.sleep(delays.uniform(0, 0.4))
            server.kill()
            for client in clients:
                client.result()
    stored = {match.id: match for match in kr.Index.open(folder).query(jpeg(0), 100_000).matches}
    assert len(acknowledged) >= 20
    for id, n in acknowledged.items():
        assert (stored[id].label, Path(stored[id].path).read_bytes()) == (f"added{n % 9}", jpeg(n % 9, n + 100))


@pytest.mark.parametrize("store", ["folder", "milvus"])
def test_generated_requests_get_no_server_error(store, folder, built, request, tmp_path):
    if store == "milvus":
        kr.Index.open(built).copy(folder := request.getfixturevalue("milvus").new_address())
    with Server(folder, "--model", built) as server:
        program = Path(sys.executable).with_name("schemathesis")
        checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
        options = ["--seed", 0, "--max-examples", 20, "--checks", checks, "--phases", "coverage,fuzzing"]
        options += ["--header", f"Authorization: Bearer {TOKEN}"]
        options += ["--exclude-path-regex", "/(retrain|rollback|export)$"]  # Each of these takes seconds.
        environment = ENVIRONMENT | {"SCHEMATHESIS_HOOKS": "tests.server.real_images"}
        process = start(program, "run", f"{server.url}/openapi.json", *options, env=environment, cwd=tmp_path)
        report, _ = process.communicate(timeout=600)
        assert process.returncode == 0, report + server.log
        for route, status in (("query", 200), ("images", 201)):  # So the requests did get past the decoder.
            assert server.metric(f'kspd_requests_total{{method="POST",route="/v1/{route}",status="{status}"}}')


def test_two_servers_share_a_collection_and_outlive_milvus(built, tmp_path):
    with MilvusLite(tmp_path) as milvus:
        kr.Index.open(built).copy(address := milvus.new_address()).close()
        assert "--model" in finish(start(sys.executable, "-m", "kspd_retrieval", "serve", address, "--port", 0), 2)[1]
        with Server(address, "--model", built) as first, Server(address, "--model", built) as second:
            assert second.query(jpeg(7)).json()["label"] != "new"
            id = first.add(jpeg(7), label="new").json()["id"]
            assert second.query(jpeg(7)).json()["label"] == "new"
            assert second.http.get(f"/v1/images/{id}").headers["Content-Type"] == "image/jpeg"

            milvus.kill()
            for server in (first, second):
                for response in (server.query(jpeg(7)), server.add(jpeg(8)), server.http.get("/healthz")):
                    assert (response.status_code, "Retry-After" in response.headers) == (503, True)
            milvus.start()
            for server in (first, second):
                assert any(server.http.get("/healthz").is_success or time.sleep(0.5) for _ in range(60))
                assert server.query(jpeg(7)).json()["label"] == "new"
            assert second.add(jpeg(8), label="later").status_code == 201
            assert first.query(jpeg(8)).json()["label"] == "later"
