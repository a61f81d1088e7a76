import time

import pytest

from tests.tui.node import Node


@pytest.fixture(autouse=True)
def fixed_surroundings():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        patch.delenv("NO_COLOR", raising=False)
        time.tzset()
        yield
    time.tzset()


@pytest.fixture
def node(tmp_path, programs, terminal):
    return Node(tmp_path, programs, terminal)
