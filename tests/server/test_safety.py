import io
import signal
import socket
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import httpx
import pytest
from PIL import Image
from starlette.datastructures import Headers

import kspd_retrieval as kr
from kspd_retrieval._server.access import Access
from tests.serving import AUTHORIZED, TOKEN, Server, jpeg


def begin_query(server):
    """Sends all of a query but its last byte. Returns the connection, and that byte."""
    request = httpx.Request("POST", server.url, files={"image": jpeg(2, 50)})
    body, connection = request.read(), HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", "/v1/query", body[:-1], dict(request.headers))
    return connection, body[-1:]


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"Authorization": TOKEN}])
def test_writing_needs_the_token(server, headers):
    path = f"/v1/images/{server.query(jpeg(0)).json()['matches'][0]['id']}"
    assert server.add(jpeg(9), headers).status_code == 401
    assert server.http.delete(path, headers=headers).status_code == 401
    assert server.http.patch(path, json={"label": "x"}, headers=headers).status_code == 401
    assert server.http.get("/v1/info").json()["count"] == 36


def test_another_site_can_neither_write_nor_read(server):
    for headers in ({"Origin": "http://other.test"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert server.add(jpeg(9), AUTHORIZED | headers).status_code == 403
        assert server.query(jpeg(0), headers).status_code == 403
    assert server.query(jpeg(0), {"Origin": server.url}).status_code == 200
    assert "access-control-allow-origin" not in server.http.get("/v1/info", headers={"Origin": "null"}).headers
    for host, status in {"other.test": 403, "localhost.other.test": 403, "localhost:1": 200, "[::1]:1": 200}.items():
        assert server.http.get("/v1/info", headers={"Host": host}).status_code == status


def test_no_request_names_a_file_or_a_url(server, built):
    file = built.parent / "photos/class0/0.jpg"
    for name in (str(file), file.as_uri(), f"{server.url}/healthz"):
        assert server.http.post("/v1/query", data={"image": name}).status_code == 422
        assert server.query(name.encode()).status_code == 422
        assert server.http.get(f"/v1/images/{name}").status_code == 404
        assert server.http.delete(f"/v1/images/{name}", headers=AUTHORIZED).status_code == 404


def test_what_is_too_large_gets_413_before_it_is_read(server):
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        connection.request("POST", "/v1/query", headers={"Content-Length": str(10**10)})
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


def test_a_full_queue_gets_503_and_empties_when_clients_leave(server):
    with ExitStack() as stack:
        for _ in range(24):
            stack.enter_context(closing(begin_query(server)[0]))
        wait_for(lambda: server.metric("kspd_requests_in_progress") == 24)
        response = server.query(jpeg(0))
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert server.http.get("/healthz").status_code == 200
    wait_for(lambda: server.metric("kspd_requests_in_progress") == 0)
    assert server.query(jpeg(0)).status_code == 200


def test_a_fresh_token_is_in_the_link_and_sigterm_finishes_a_request(folder):
    with Server(folder, token=None) as server:
        address, _, token = server.link.partition("#token=")
        assert address == f"{server.url}/"
        assert server.add(jpeg(9), {"Authorization": "Bearer"}).status_code == 401
        assert server.add(jpeg(9), {"Authorization": f"Bearer {token}"}).status_code == 201
        connection, rest = begin_query(server)
        wait_for(lambda: server.metric("kspd_requests_in_progress") == 1)
        server.process.send_signal(signal.SIGTERM)

        def has_stopped_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", server.port)) != 0

        wait_for(has_stopped_listening)
        connection.send(rest)
        assert b'"label":"class2"' in connection.getresponse().read()
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("token", "public_read", "host", "without_token", "with_token"),
    [
        (TOKEN, False, "any.test", [None, 401, 401, 401, 401, 401, 401], [None] * 7),
        (TOKEN, True, "shop.test:80", [None] * 6 + [401], [None] * 7),
        ("", True, "192.0.2.1", [None] * 6 + [403], [None] * 6 + [403]),
        (TOKEN, True, "other.test", [403] * 7, [403] * 7),
    ],
)
def test_the_rules_on_an_open_address(monkeypatch, token, public_read, host, without_token, with_token):
    monkeypatch.setenv("KSPD_TOKEN", token)
    access = Access.of("0.0.0.0", "0.0.0.0", public_read, ["Shop.test"])
    requests = [("GET", path) for path in ("/healthz", "/", "/docs", "/metrics", "/v1/images/1")]
    requests += [("POST", "/v1/query"), ("POST", "/v1/images")]
    for headers, expected in (({}, without_token), (AUTHORIZED, with_token)):
        refusals = [access.refusal_of(*request, Headers({"Host": host} | headers)) for request in requests]
        assert [refused and refused.status_code for refused in refusals] == expected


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
