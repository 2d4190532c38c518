"""A real `milvus-lite server` on a free port. `make test` installs it, in an environment inside this one."""

import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

from tests.launching import free_port

PROGRAM = shutil.which("milvus-lite", path=Path(sys.prefix, "milvus-lite/bin"))


class MilvusLite:
    def __init__(self, folder):
        if not PROGRAM:
            pytest.skip("needs milvus-lite, which `make test` installs")
        self.folder, self.port = folder, free_port()

    def new_address(self):
        return f"milvus://127.0.0.1:{self.port}/test_{uuid.uuid4().hex}"

    def start(self):
        options = ["--data-dir", self.folder / "data", "--host", "127.0.0.1", "--port", str(self.port)]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen([PROGRAM, "server", *options], stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.1)
        self.kill()
        raise AssertionError((self.folder / "log").read_text())

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()
