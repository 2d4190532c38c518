"""Choosing a device. A GPU that is counted but cannot be opened is what too old a driver looks like."""

import socket

import psutil
import pytest
import torch

import kspd_retrieval as kr
from kspd_retrieval._distributed import devices
from tests.photographs import TINY


@pytest.fixture
def counted_gpus(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("this machine's GPU works")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)


def test_fine_tuning_does_not_retreat_to_the_cpu(counted_gpus, photos, tmp_path):
    with pytest.raises(kr.KSPDError, match=r"cannot use this machine's GPU.*--device cpu"):
        kr.train("cpu", TINY, data=photos, out=tmp_path)


def test_other_work_retreats_and_says_so(counted_gpus, caplog):
    assert devices.device_for(None).type == "cpu"
    assert "Using the CPU" in caplog.text


@pytest.mark.parametrize("name", [None, "cuda"])
def test_a_launched_process_touches_only_its_own_gpu(name, counted_gpus, monkeypatch):
    touched = []
    monkeypatch.setattr(devices, "_failure_of", touched.append)
    devices.device_for(name, rank=2)
    assert touched == ["cuda:2"]


def test_gloo_gets_the_interface_that_leads_to_the_main_machine():
    assert devices.interface_towards("127.0.0.1") is None
    for name, addresses in psutil.net_if_addrs().items():
        for each in addresses:
            if each.family == socket.AF_INET and not each.address.startswith("127."):
                assert devices.interface_towards(each.address) == name
