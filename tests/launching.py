"""Real processes on the CPU."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ENVIRONMENT = os.environ | {
    "ACCELERATE_USE_CPU": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "PYTHONPATH": str(Path(__file__).parents[1]),
}
KSPD = [sys.executable, "-m", "kspd_retrieval"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(port, machines=1, rank=0):
    return [
        *(sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2),
        *("--num_machines", machines, "--machine_rank", rank),
        *("--main_process_ip", "127.0.0.1", "--main_process_port", port),
    ]


def start(*command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": ENVIRONMENT}
    return subprocess.Popen([str(word) for word in command], **pipes | options)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def on_two_processes(*arguments):
    return finish(start(*launcher(free_port()), *arguments))
