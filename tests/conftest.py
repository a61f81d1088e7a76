import contextlib
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests import needs
from tests.running import Programs
from tests.terminal import Terminal

settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("few", settings.get_profile("quick"), max_examples=10)
settings.register_profile("long", settings.get_profile("quick"), max_examples=1000)
settings.load_profile(os.environ.get("MLTOP_PROPERTIES", "quick"))

pytest.register_assert_rewrite("tests.golden.harness")
pytest_plugins = ["tests.markers"]
gc.set_threshold(20_000)  # as in mltop itself: snapshots form next to no cycles


@pytest.fixture
def programs():
    with Programs() as started:
        yield started


@pytest.fixture
def terminal(tmp_path_factory):
    """Opens real terminals: `terminal(width, height, env)`."""
    needs.program("tmux")
    with contextlib.ExitStack() as opened:
        yield lambda *size, **options: opened.enter_context(
            contextlib.closing(Terminal(tmp_path_factory.mktemp("tmux"), *size, **options))
        )
