import time

import pytest

from mltop.collectors.nvml.collector import NvmlCollector
from mltop.model.readings import SourceError
from tests.standin.driver import Driver, Gpu

DEADLINE_S = 20


class Node:
    """The real collector on a stand-in driver."""

    def __init__(self, driver):
        self.driver = driver
        self.collector = NvmlCollector()

    def read(self, timeout_s=DEADLINE_S):
        return self.collector.read(timeout_s)

    def one_shot(self, apart_s=0):
        self.read()
        time.sleep(apart_s)
        return self.read()

    def gap(self, timeout_s=DEADLINE_S):
        with pytest.raises(SourceError) as raised:
            self.read(timeout_s)
        return raised.value.gap

    def until(self, condition, timeout_s=0.2):
        """Reads, through failures of the whole source, until the readings meet the condition."""
        deadline = time.monotonic() + DEADLINE_S
        while True:
            try:
                if condition(latest := self.read(timeout_s)):
                    return latest
            except SourceError as error:
                latest = error.gap
            assert time.monotonic() < deadline, latest
            time.sleep(0.05)

    def children(self):
        """The PIDs that have loaded the library, oldest first."""
        return [call.pid for call in self.driver.calls("nvmlInit*")]


@pytest.fixture
def start(tmp_path, monkeypatch):
    nodes = []

    def start(*gpus, **options):
        driver = Driver(tmp_path / str(len(nodes)), **{"gpus": list(gpus) or [Gpu()], "log_calls": True, **options})
        for name, value in driver.env.items():
            monkeypatch.setenv(name, value)
        nodes.append(Node(driver))
        return nodes[-1]

    yield start
    for node in nodes:
        node.collector.close()
