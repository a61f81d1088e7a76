"""The capture of ops that is running, and the latest ones. They outlast the screen that asked."""

import threading
from collections.abc import Callable
from datetime import datetime, timezone
from typing import NamedTuple

from mltop.feeds.feed import Commands, FeedError
from mltop.model.capture import Capture
from mltop.model.process import ProcessKey


class CaptureRequest(NamedTuple):
    host: str | None
    process: ProcessKey
    time: datetime

    @property
    def name(self) -> str:
        return f"PID {self.process[0]}" + (f" on {self.host}" if self.host else "")


class Captures:
    def __init__(self) -> None:
        self.running: CaptureRequest | None = None
        self.result: tuple[CaptureRequest, Capture] | None = None
        self.failure: tuple[CaptureRequest, str] | None = None  # since that result

    def start(
        self, commands: Commands, host: str | None, process: ProcessKey, deliver: Callable[[Capture | str], object]
    ) -> None:
        """`deliver` is called on another thread, with what `finish` takes."""
        self.running = CaptureRequest(host, process, datetime.now(timezone.utc))
        threading.Thread(target=lambda: deliver(_attempt(commands, process)), name="capture", daemon=True).start()

    def finish(self, outcome: Capture | str) -> CaptureRequest:
        assert self.running
        request, self.running = self.running, None
        if isinstance(outcome, str):
            self.failure = request, outcome
        else:
            self.result, self.failure = (request, outcome), None
        return request


def _attempt(commands: Commands, process: ProcessKey) -> Capture | str:
    try:
        capture = commands.capture_ops(process)
    except FeedError as error:
        return str(error)
    except Exception as error:  # its traceback would cover the screen, and the capture would never end
        return f"Unexpected {error!a:.200}. Please report this."
    if any(each.state == "ok" for each in capture.processes):
        return capture
    return " ".join(each.detail or each.state for each in capture.processes)
