"""Chooses and checks this process's device, and the network interface over which it reaches other machines."""

import os
import socket
import warnings
from contextlib import suppress

import torch

from .._console import warn_once
from .._errors import KSPDError


def _failure_of(device: str | torch.device) -> str | None:
    """Run a kernel, since torch can allocate on a GPU that it has no kernels for."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.zeros(1, device=device).add_(1).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        return str(error).strip().splitlines()[0].split(". ")[0]
    return None


def _installed_gpu() -> torch.device | None:
    """NVIDIA's management library counts the GPUs even where their driver is too old for torch."""
    with warnings.catch_warnings(action="ignore"):
        if torch.version.cuda and torch.cuda.device_count():
            return torch.device("cuda")
        return torch.accelerator.current_accelerator(check_available=True)


def device_for(name: str | torch.device | None, needs_gpu: bool = False, rank: int | None = None) -> torch.device:
    """Return the named device, checked by using it. With no name, a GPU if there is one.

    Args:
        needs_gpu: Whether a GPU that is there but cannot be used is an error, and not a reason to take the CPU.
        rank: This process's number on its machine, if there are several. It then touches only its own GPU.
    """
    wants_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    wanted = name or (not wants_cpu and _installed_gpu()) or "cpu"
    if rank is not None and str(wanted).startswith("cuda"):
        wanted = f"cuda:{rank % max(1, torch.cuda.device_count())}"
    if not (cause := _failure_of(wanted)):
        return torch.device(wanted)
    if name:
        raise KSPDError(f"Cannot use the device {name!r}: {cause}. Give cpu, cuda, cuda:N or mps.")
    problem = f"torch {torch.__version__} cannot use this machine's GPU: {cause}."
    remedy = "Install the build of torch that suits the GPU and its driver"
    if needs_gpu:
        raise KSPDError(f"{problem} {remedy}, or give --device cpu.")
    warn_once(f"{problem} Using the CPU. {remedy}.")
    return torch.device("cpu")


def interface_towards(host: str) -> str | None:
    """Return the network interface that leads to `host`, or else to other machines. It sends nothing.

    Gloo would listen at the address of this machine's own name, which on Debian is loopback. For that reason the main
    machine's name may lead to loopback too.
    """
    import psutil

    addresses = {
        each.address: name
        for name, of_interface in psutil.net_if_addrs().items()
        for each in of_interface
        if each.family == socket.AF_INET and not each.address.startswith("127.")
    }
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        if name := addresses.get(probe.getsockname()[0]):
            return name
    return None if host in ("localhost", "127.0.0.1") else next(iter(addresses.values()), None)
