"""Real Milvus servers. `make test` installs Lite, and `make test-slow` Standalone, each in its own environment.

Standalone listens on every address of its machine, so it gets a network namespace that has only loopback. To run a
command in there, with the server's port in KSPD_TEST_MILVUS_PORT:

    python -m tests.milvus COMMAND [ARGUMENT ...]
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import pytest

from tests.launching import free_port

LITE = shutil.which("milvus-lite", path=Path(sys.prefix, "milvus-lite/bin"))
STANDALONE = shutil.which("milvus-server", path=Path(sys.prefix, "milvus-standalone/bin"))
PORT_VARIABLE = "KSPD_TEST_MILVUS_PORT"
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


class Milvus:
    def __init__(self, port):
        self.port = port

    def new_address(self):
        return f"milvus://127.0.0.1:{self.port}/test_{uuid.uuid4().hex}"


class MilvusLite(Milvus):
    def __init__(self, folder):
        if not LITE:
            pytest.skip("needs milvus-lite, which `make test` installs")
        super().__init__(free_port())
        self.folder = folder

    def start(self):
        options = ["--data-dir", self.folder / "data", "--host", "127.0.0.1", "--port", str(self.port)]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen([LITE, "server", *options], stdout=log, stderr=log)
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


def can_isolate():
    return shutil.which("unshare") and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0


def beside_standalone(command):
    """Run the command while a Standalone runs, and return its exit status."""
    port = "19530"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        server = subprocess.Popen(
            [STANDALONE, "--data", folder, "--proxy-port", port],
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            start_new_session=True,
        )
        try:
            if not any(b"Ctrl+C to exit" in line for line in server.stdout):
                sys.exit("Milvus Standalone did not start.")
            return subprocess.run(command, env=os.environ | {PORT_VARIABLE: port}).returncode
        finally:
            os.killpg(server.pid, signal.SIGKILL)


if __name__ == "__main__":
    if sys.argv[1] != "--isolated":
        sys.exit(
            subprocess.run([*ISOLATED, sys.executable, "-m", "tests.milvus", "--isolated", *sys.argv[1:]]).returncode
        )
    sys.exit(beside_standalone(sys.argv[2:]))
