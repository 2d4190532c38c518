"""The lower bounds in pyproject.toml are true: with each dependency at its bound, the pools work and a model trains."""

import shutil
import subprocess
import sys
import tomllib

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform != "linux" or sys.version_info >= (3, 12), reason="the bounds are for the oldest Python"
    ),
]

TESTS = [
    "tests/pooling",
    "tests/release/test_stored.py",
    "tests/release/test_surface.py",
    "tests/linalg/test_fused.py",
    "tests/training/test_losses.py",
]
SLOW_TESTS = [
    "tests/pooling/test_contract.py",
    "tests/linalg/test_fused.py::test_the_kernels_agree_with_fp64_under_the_interpreter[small]",
]


def test_the_oldest_dependencies_work(repository, tmp_path):
    project = tomllib.loads((repository / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    oldest = [requirement.replace(">=", "==") for requirement in project["dependencies"]]
    tools = ["pytest", "hypothesis", "pymilvus", "scikit-image", "httpx"]
    python = tmp_path / "venv/bin/python"
    try:
        for command in (
            [sys.executable, "-m", "venv", tmp_path / "venv"],
            [python, "-m", "pip", "install", "--quiet", "--no-compile", *oldest, *tools],
            [python, "-m", "pip", "install", "--quiet", "--no-deps", "--editable", repository],
            [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *TESTS],
            [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "slow", *SLOW_TESTS],
        ):
            done = subprocess.run(command, cwd=repository, capture_output=True, text=True, check=False)
            assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    finally:
        shutil.rmtree(tmp_path / "venv", ignore_errors=True)  # It takes 7 GB.
