"""`kspd serve` as a real process, on a free port."""

import io
import tempfile

import httpx

from tests.launching import ENVIRONMENT, KSPD, start
from tests.photographs import picture

TOKEN = "a secret"
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}


def jpeg(number, seed=0):
    picture(number, seed).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


class Server:
    """`link` is what it printed. `http` sends the token, and `anonymous` does not."""

    def __init__(self, index, *options, token=TOKEN, port=0, search_token=""):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        environment = ENVIRONMENT | {"KSPD_TOKEN": token or "", "KSPD_SEARCH_TOKEN": search_token}
        self.process = start(*KSPD, "serve", index, "--port", port, *options, env=environment, stderr=self._log)
        self.link = self.process.stdout.readline().strip()
        assert self.link, self.log
        self.port = httpx.URL(self.link).port
        self.url = f"http://127.0.0.1:{self.port}"
        self.anonymous, self.http = (httpx.Client(base_url=self.url, timeout=60, trust_env=False) for _ in range(2))
        self.http.headers["Authorization"] = f"Bearer {token or self.link.partition('#token=')[2]}"

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def query(self, content, headers=None, **fields):
        return self.http.post("/v1/query", files={"image": ("query.jpg", content)}, data=fields, headers=headers)

    def add(self, content, headers=None, **fields):
        return self.http.post("/v1/images", files={"image": ("new.jpg", content)}, data=fields, headers=headers)

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.anonymous.close()
        if self.process.returncode is None:
            self.kill()
