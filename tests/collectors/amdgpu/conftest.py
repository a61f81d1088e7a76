import time
from types import SimpleNamespace

import pytest

from mltop.collectors.amdgpu import collector, devices, fdinfo, kfd
from tests.standin.amd import AmdMachine


@pytest.fixture
def machine(tmp_path):
    """Synthetic: see the builder."""
    return AmdMachine(tmp_path)


@pytest.fixture
def read(machine, monkeypatch):
    """Reads the machine, `after_s` later than the previous time on the clock that rates and intervals use."""
    clock = SimpleNamespace(now=time.monotonic() // 1)
    clock.monotonic = lambda: clock.now
    for module in (devices, fdinfo, kfd):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(collector, "ANSWER_TIMEOUT_S", 20)
    source = collector.AmdgpuCollector(machine.sysfs, machine.proc)

    def read(after_s=1):
        clock.now += after_s
        return source.read()

    return read
