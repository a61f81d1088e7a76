"""An event loop that pauses while another thread answers a key."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

_PAUSE_S = 0.07
_LEAST_APART_S = 0.14  # a key that is held down must not make the hosts seem slow


class YieldingLoop(asyncio.SelectorEventLoop):
    """The feed's loop. Reading pipe after pipe, it drops and retakes the GIL so fast that no other thread gets it."""

    _paused_at = 0.0

    def ask_for_pause(self) -> None:
        """Make the loop pause before its next read. Any thread may call this."""
        if (now := time.monotonic()) - self._paused_at >= _LEAST_APART_S:
            self._paused_at = now

    def pause_if_asked(self) -> None:
        if (left_s := self._paused_at + _PAUSE_S - time.monotonic()) > 0:
            time.sleep(left_s)

    def add_reader(self, fd: Any, callback: Callable[..., object], *args: Any) -> None:  # type: ignore[override]
        def read() -> None:
            self.pause_if_asked()
            callback(*args)

        super().add_reader(fd, read)
