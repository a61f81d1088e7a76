import contextlib

import pytest
from hypothesis import settings

from tests import needs
from tests.running import Programs
from tests.terminal import Terminal

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
