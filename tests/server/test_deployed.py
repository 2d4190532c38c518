"""The server where it is really deployed: behind nginx or Caddy, as the manual sets them up, and on every address."""

import base64
import hashlib
import os
import shutil
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect

from tests.launching import ENVIRONMENT, free_port
from tests.manual.pages import ROOT, blocks
from tests.milvus import ISOLATED, can_isolate
from tests.server.page import person_at

SHOWN = {
    name: [block.code for block in blocks(ROOT / "docs/deploying.md") if block.language == name]
    for name in ("nginx", "caddy")
}
BARE = "location / { proxy_pass http://127.0.0.1:8000; }"
LOGIN = "auth_basic staff; auth_basic_user_file passwords;"
NGINX = """daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path a; proxy_temp_path b; fastcgi_temp_path c; uwsgi_temp_path d; scgi_temp_path e;
    server {{ listen 127.0.0.1:{port}; {site} }}
}}"""


@contextmanager
def proxy(name, site, folder):
    """Yields the port on which it listens, on loopback alone."""
    if not (program := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip(f"needs {name}")
    port, file = free_port(), folder / "config"
    if name == "nginx":
        file.write_text(NGINX.format(port=port, site=site))
        (folder / "passwords").write_bytes(b"staff:{SHA}" + base64.b64encode(hashlib.sha1(b"secret").digest()))
        command = [program, "-p", folder, "-c", file, "-e", "stderr"]
    else:
        file.write_text("{\nadmin off\n}\n" + site.replace("shop.example.com {", f"http://:{port} {{\nbind 127.0.0.1"))
        command = [program, "run", "--config", file, "--adapter", "caddyfile"]
    with subprocess.Popen(command, env={"HOME": str(folder)}) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield port
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "site", "path", "width"),
    [
        ("nginx", BARE, "", 360),
        ("nginx", LOGIN + BARE, "", 1280),
        ("nginx", SHOWN["nginx"][0], "", 1280),
        ("nginx", SHOWN["nginx"][1], "/search", 1280),
        ("caddy", SHOWN["caddy"][0], "", 1280),
        ("caddy", SHOWN["caddy"][1], "/search", 1280),
    ],
    ids=["nginx's defaults", "nginx's login", "nginx", "nginx's sub-path", "caddy", "caddy's sub-path"],
)
def test_the_page_works_through_a_proxy_and_strangers_read_nothing(name, site, path, width, browser, shop, tmp_path):
    login = {"username": "staff", "password": "secret"}
    with (
        proxy(name, site.replace(":8000", f":{shop.port}"), tmp_path) as port,
        person_at(browser, width, http_credentials=login) as person,
    ):
        stranger = httpx.get(f"http://127.0.0.1:{port}{path}/v1/classes", auth=("staff", "secret"), trust_env=False)
        assert stranger.status_code == 401
        person.open(url := f"http://shop.test:{port}{path}")
        person.searches_teaches_and_undoes("proxied")
        person.page.goto(f"{url}/docs")
        expect(person.page.get_by_text("/v1/query")).to_be_visible()


IN_A_NAMESPACE = """
import subprocess, sys, httpx
from tests.serving import AUTHORIZED, Server, jpeg

subprocess.run(["ip", "address", "add", "192.0.2.1/32", "dev", "lo"], check=True)
for options, token in (([], "a secret"), (["--public-read"], "")):
    with Server(sys.argv[1], "--host", "0.0.0.0", *options, token=token, search_token="kiosk") as server:
        http = httpx.Client(base_url=f"http://192.0.2.1:{server.port}", trust_env=False)
        for headers in ({}, {"X-KSPD-Token": "kiosk"}, AUTHORIZED):
            responses = http.get("/healthz"), http.post("/v1/query", files={"image": jpeg(0)}, headers=headers)
            responses += http.get("/v1/classes", headers=headers), http.delete("/v1/images/absent", headers=headers)
            print(*(response.status_code for response in responses))
"""


@pytest.mark.slow
def test_the_modes_on_every_address_in_a_network_of_its_own(folder):
    if sys.platform != "linux" or not can_isolate():
        pytest.skip("needs a network namespace")
    command = [*ISOLATED, sys.executable, "-c", IN_A_NAMESPACE, folder]
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)
    with_tokens = ["200 401 401 401", "200 200 403 403", "200 200 200 404"]
    assert done.stdout.splitlines() == [*with_tokens, *["200 200 200 403"] * 3], done.stderr


def test_the_cpu_s_requirements_are_the_project_s():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [each.partition(";")[0] for each in (*project["dependencies"], *project["optional-dependencies"]["serve"])]
    listed = (ROOT / "deploy/requirements-cpu.txt").read_text().splitlines()[1:]
    assert listed == [each for each in wanted if not each.startswith("faiss-gpu")]
