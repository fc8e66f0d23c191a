"""A GPU is played by torch's own functions, patched."""

import pytest
import torch

from eta_guards import device

FAULTS = [torch.AcceleratorError("an illegal memory access"), RuntimeError("CUBLAS_STATUS_FAILED")]


@pytest.fixture
def gpus(monkeypatch):
    """Two GPUs, of which the guard uses the second. Those in the returned set are broken."""
    broken = set()

    def synchronize(index):
        if index in broken:
            raise FAULTS[0]

    def leave(status):
        raise SystemExit(status)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: index * 1024)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(device.os, "_exit", leave)
    return broken


@pytest.mark.parametrize("fault", FAULTS)
def test_a_guard_exits_when_its_device_no_longer_works(gpus, fault, caplog):
    gpus.add(1)
    with pytest.raises(SystemExit, match="1"), device.inference():
        raise fault
    assert "no longer works" in caplog.text


@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_that_the_device_survives_fails_only_its_batch(gpus, fault):
    gpus.add(0)
    with pytest.raises(type(fault)), device.inference():
        raise fault
