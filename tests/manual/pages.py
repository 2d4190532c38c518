"""Reading a page of the manual, and running its examples as a reader would.

A fenced block's first line says what happens to it:

    sh                    runs in bash. Its last line may be `kspd serve`, which runs until the page ends.
    python                runs in a process of its own.
    ANY title="FILE"      is saved as that file.
    text                  is what the block before it printed. A line `...` stands for any others.
    console               needs other hardware, data or a network, so it does not run.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tests.launching import ENVIRONMENT, free_port

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

_FENCE = re.compile(r'^```(\w+)(?: title="(\S+)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)
# A path, an id, a product's name, the pool that came second, or a number.
_VARYING = re.compile(
    r"(?<!\S)/\S+|\b[0-9a-f]{8,}\b|\b[A-Z][a-z]+(-[A-Z][a-z]+)+|(?<=vs )\w+|(?<![\w@])[+-]?\d[\d,]*(\.\d+)?"
)
_PORT_IN_MANUAL = "8000"


class Block(NamedTuple):
    language: str
    file: str | None
    code: str
    span: tuple[int, int]

    @property
    def runs(self):
        return self.language in ("sh", "python") and not self.file


def blocks(page):
    found = _FENCE.finditer(page.read_text(encoding="utf-8"))
    return [Block(*match.groups(), match.span(3)) for match in found]


def shape_of(line):
    """A printed line without its figures, and without the names that depend on the images."""
    return " ".join(_VARYING.sub("#", line).split())


def missing_from(printed, shown):
    """The lines that a page shows, and that were not printed in that order, figures aside."""
    rest = iter(map(shape_of, printed.splitlines()))
    return [line for line in shown.splitlines() if line.strip() not in ("", "...") and shape_of(line) not in rest]


def kspd_arguments(code):
    """The arguments of each `kspd` command in a block."""
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        for program in ("kspd", "kspd_retrieval"):
            if program in words and words[0] != "docker":
                yield words[words.index(program) + 1 :]


class Terminal(ExitStack):
    """Runs commands in one folder. Leaving it stops any server that they started."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.port = str(free_port())
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = ENVIRONMENT | {"PATH": path, "PYTHONUNBUFFERED": "1", "no_proxy": "127.0.0.1"}

    def run(self, language, code):
        """Returns what the code printed, on stdout and stderr together."""
        if "kspd serve" in code:
            *before, serve = code.splitlines()
            return self.run(language, "\n".join(before)) + self._serve(serve)
        if language == "python":
            return self._finish([sys.executable, "-c", code])
        code = code.replace(f":{_PORT_IN_MANUAL}", f":{self.port}")
        return self._finish(["bash", "-e", "-o", "pipefail", "-c", code])

    def _finish(self, command):
        done = subprocess.run(
            command, cwd=self.folder, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        assert done.returncode == 0, f"{command[-1]}\n{done.stdout}"
        assert '{"detail":' not in done.stdout, f"The server refused {command[-1]}\n{done.stdout}"
        return done.stdout

    def _serve(self, code):
        log = self.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        server = subprocess.Popen(
            ["bash", "-e", "-c", f"{code} --port {self.port}"],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        )
        self.enter_context(server)
        link = server.stdout.readline()
        log.seek(0)
        assert link, log.read()
        self.callback(os.killpg, server.pid, signal.SIGTERM)
        return log.read() + link.replace(f":{self.port}", f":{_PORT_IN_MANUAL}")


def run_page(page, folder):
    """Run a page's blocks in order. Returns each `text` block with what was printed for it."""
    outputs = []
    printed = None
    with Terminal(folder) as terminal:
        for block in blocks(page):
            if block.language == "text":
                assert printed is not None, f"{page.name} shows the output of nothing:\n{block.code}"
                outputs.append((block, printed))
            if block.file:
                (folder / block.file).write_text(block.code, encoding="utf-8")
            printed = terminal.run(block.language, block.code) if block.runs else None
    return outputs
