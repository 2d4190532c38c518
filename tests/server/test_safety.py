import io
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import httpx
import pytest
from PIL import Image
from starlette.datastructures import Headers
from starlette.testclient import TestClient

import kspd_retrieval as kr
from kspd_retrieval._distributed.cores import _quota
from kspd_retrieval._index import BrowsableIndex
from kspd_retrieval._index.folder.store import WRITE_LOCK, locked
from kspd_retrieval._server.access import Access
from kspd_retrieval._server.app import create_app
from kspd_retrieval._server.kept import KeptQueries
from kspd_retrieval._server.limits import Limits
from tests.serving import AUTHORIZED, TOKEN, Server, jpeg


def begin_query(server):
    """Sends all of a query but its last byte. Returns the connection, and that byte."""
    request = httpx.Request("POST", server.url, files={"image": jpeg(2, 50)}, headers=server.http.headers)
    body, connection = request.read(), HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", "/v1/query", body[:-1], dict(request.headers))
    return connection, body[-1:]


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"Authorization": TOKEN}])
def test_every_route_but_health_needs_the_token_on_loopback_too(server, headers):
    routes = [
        (method, path)
        for path, methods in server.http.get("/openapi.json").json()["paths"].items()
        for method in methods
    ]
    statuses = {route: server.anonymous.request(*route, headers=headers).status_code for route in routes}
    assert len(routes) > 25 and statuses == dict.fromkeys(routes, 401) | {("get", "/healthz"): 200}
    assert server.anonymous.get("/openapi.json", headers=headers).status_code == 401


def test_the_token_can_travel_beside_a_proxy_s_login(server):
    assert server.anonymous.get("/v1/info", auth=("staff", "secret"), headers={"X-KSPD-Token": TOKEN}).is_success


def test_another_site_can_neither_write_nor_read(server):
    for headers in ({"Origin": "http://other.test"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert server.add(jpeg(9), AUTHORIZED | headers).status_code == 403
        assert server.query(jpeg(0), headers).status_code == 403
    assert server.query(jpeg(0), {"Origin": server.url}).status_code == 200
    assert "access-control-allow-origin" not in server.http.get("/v1/info", headers={"Origin": "null"}).headers
    preflight = {"Origin": "http://other.test", "Access-Control-Request-Headers": "x-requested-with"}
    assert not any(
        name.startswith("access-control") for name in server.http.options("/v1/query", headers=preflight).headers
    )


def test_no_request_names_a_file_or_a_url(server, built):
    file = built.parent / "photos/class0/0.jpg"
    for name in (str(file), file.as_uri(), f"{server.url}/healthz"):
        assert server.http.post("/v1/query", data={"image": name}).status_code == 422
        assert server.query(name.encode()).status_code == 422
        assert server.http.get(f"/v1/images/{name}").status_code == 404
        assert server.http.delete(f"/v1/images/{name}", headers=AUTHORIZED).status_code == 404


def test_what_is_too_large_gets_413_before_it_is_read(server):
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        connection.request("POST", "/v1/query", headers={"Content-Length": str(10**10)} | AUTHORIZED)
        assert connection.getresponse().status == 413
    request = httpx.Request("POST", server.url, files={"image": bytes(2 * 10**6)})
    with_no_length = {"content": iter([request.read()]), "headers": {"Content-Type": request.headers["Content-Type"]}}
    assert server.http.post("/v1/query", **with_no_length).status_code == 413
    Image.new("1", (1001, 1000)).save(buffer := io.BytesIO(), "PNG")
    for response in (server.query(buffer.getvalue()[:60]), server.add(buffer.getvalue(), box="0,0,9,9")):
        assert (response.status_code, "1 megapixels" in response.text) == (413, True)


def test_a_damaged_chunk_does_not_get_an_image_past_the_pixel_limit(server):
    Image.new("1", (1001, 1000)).save(buffer := io.BytesIO(), "PNG")
    whole = buffer.getvalue()
    damaged = whole[:33] + b"\0\0\0\3tEXta\0b" + bytes(4) + whole[33:]
    id = server.query(jpeg(1)).json()["matches"][0]["id"]
    explained = server.http.post("/v1/explain", files={"image": damaged}, data={"id": id})
    responses = [server.query(damaged), server.query(damaged, box="0,0,9,9"), server.add(damaged), explained]
    assert [response.status_code for response in responses] == [413] * 4


def test_stalled_uploads_hold_no_place_in_the_queue(server):
    with ExitStack() as stack:
        stalled = [begin_query(server) for _ in range(64)]
        for connection, _ in stalled:
            stack.callback(connection.close)
        assert server.query(jpeg(0)).status_code == 200
        assert server.metric("kspd_requests_in_progress") == 0
        connection, rest = stalled[0]
        connection.send(rest)
        assert connection.getresponse().status == 200


@pytest.mark.slow
def test_a_full_queue_gets_503_and_a_silent_client_is_sent_away(server, shared_folder):
    stalled, _ = begin_query(server)
    with closing(stalled), socket.create_connection(("127.0.0.1", server.port), 60) as half:
        half.send(b"GET /healthz HTTP/1.1\r\nHo")
        with locked(shared_folder / WRITE_LOCK, 0), ThreadPoolExecutor(24) as pool:
            for _ in range(24):
                pool.submit(server.http.delete, "/v1/classes/absent")
            wait_for(lambda: server.metric("kspd_requests_in_progress") == 24)
            response = server.query(jpeg(0))
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
            assert server.http.get("/healthz").status_code == 200
        assert (stalled.getresponse().status, half.recv(1)) == (408, b"")
    assert server.query(jpeg(0)).status_code == 200


def test_the_application_takes_a_lifespan_scope(built, tmp_path):
    access = Access.of("localhost", "127.0.0.1", False, [])
    app = create_app(BrowsableIndex(built), access, Limits(1, 1, 1), KeptQueries(tmp_path / "none", None))
    with TestClient(app) as client:
        assert client.get("/healthz").is_success


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_a_container_s_cpu_quota_is_read(files, cores, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert _quota(tmp_path) == cores


@pytest.mark.slow
def test_a_fresh_token_is_in_the_link_and_sigterm_finishes_a_request(folder):
    with Server(folder, token=None) as server:
        address, _, token = server.link.partition("#token=")
        assert address == f"{server.url}/"
        assert server.add(jpeg(9), {"Authorization": "Bearer"}).status_code == 401
        assert server.add(jpeg(9), {"Authorization": f"Bearer {token}"}).status_code == 201
        connection, rest = begin_query(server)
        assert server.http.get("/v1/session").is_success  # By now it has read those headers too.
        server.process.send_signal(signal.SIGTERM)

        def has_stopped_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", server.port)) != 0

        wait_for(has_stopped_listening)
        connection.send(rest)
        assert b'"label":"class2"' in connection.getresponse().read()
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("token", "public_read", "host", "given", "statuses"),
    [
        (TOKEN, False, "any.test", "", [None, None, 401, 401, 401, 401, 401]),
        (TOKEN, False, "any.test", "kiosk", [None, None, None, None, 403, 403, 403]),
        (TOKEN, False, "any.test", TOKEN, [None] * 7),
        (TOKEN, True, "shop.test:80", "", [None] * 5 + [401, 401]),
        ("", True, "192.0.2.1", "", [None] * 5 + [403, 403]),
        (TOKEN, True, "shop.test.other.test", "", [None, None] + [403] * 5),
        (TOKEN, True, "other.test", TOKEN, [None] * 7),
    ],
)
def test_who_may_do_what(monkeypatch, token, public_read, host, given, statuses):
    monkeypatch.setenv("KSPD_TOKEN", token)
    monkeypatch.setenv("KSPD_SEARCH_TOKEN", "kiosk")
    access = Access.of("0.0.0.0", "0.0.0.0", public_read, ["Shop.test"])
    requests = [("GET", "/healthz"), ("GET", "/"), ("POST", "/v1/query"), ("GET", "/v1/images/1")]
    requests += [("GET", "/v1/images"), ("GET", "/v1/export"), ("POST", "/v1/images")]
    refusals = [access.refusal_of(*request, Headers({"Host": host, "X-KSPD-Token": given})) for request in requests]
    assert [refused and refused.status_code for refused in refusals] == statuses


def test_it_does_not_start_unsafe_or_wrong(kspd, built, model_folder, server, monkeypatch):
    monkeypatch.delenv("KSPD_TOKEN", raising=False)
    with pytest.raises(kr.KSPDError, match="Set KSPD_TOKEN"):
        Access.of("0.0.0.0", "0.0.0.0", False, [])
    for arguments, message in (
        ([built, "--port", server.port], "Cannot listen"),
        ([built, "--port", server.port, "--model", model_folder], "not the model of"),
        ([built.parent, "--port", server.port], "not an index"),
    ):
        status, _, err = kspd("serve", *arguments)
        assert (status, message in err) == (2, True)
