"""The capture of ops that is running, and the latest outcomes. They outlast the screen that started them."""

from datetime import datetime
from typing import NamedTuple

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
        self.failure: tuple[CaptureRequest, str] | None = None  # only if it came after `result`

    def finish(self, request: CaptureRequest, outcome: Capture | str) -> None:
        """Keep a capture, or the reason why it failed."""
        self.running = None
        if isinstance(outcome, str):
            self.failure = request, outcome
        elif any(each.state == "ok" for each in outcome.processes):
            self.result, self.failure = (request, outcome), None
        else:
            self.failure = request, " ".join(each.detail or each.state for each in outcome.processes)
