"""Runs cases one after another, each within its own time limit and all within the kit's."""

import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from tools.gpu_kit.archive import Archive
from tools.gpu_kit.children import Children
from tools.gpu_kit.limits import Interrupted, Limits, TimedOut
from tools.gpu_kit.results import CaseResult, Check, check
from tools.gpu_kit.stage import CaseError, Gpu, Stage


@dataclass(frozen=True)
class Case:
    name: str
    about: str
    run: Callable[[Stage], Iterable[Check]]
    limit_s: float = 60
    fills_memory: bool = False


class Runner:
    """`home` is the kit's temporary folder. No case goes on past `deadline`, a time of the monotonic clock."""

    def __init__(self, home: Path, archive: Archive, limits: Limits, deadline: float) -> None:
        self.gpu = Gpu()
        self._home, self._archive, self._limits, self._deadline = home, archive, limits, deadline
        (home / "scratch").mkdir()
        self._children = Children(home / "scratch")

    def run(self, case: Case) -> CaseResult:
        """Run a case, end its processes and archive its files. Whatever goes wrong in it is part of the result."""
        began = time.monotonic()
        if self._limits.stop_signal:
            return CaseResult(case.name, case.about, "not run", "The kit was interrupted.")
        if began >= self._deadline:
            return CaseResult(case.name, case.about, "not run", "The kit's time was up.")
        if case.fills_memory and not self.gpu.may_fill:
            return CaseResult(case.name, case.about, "skipped", "It would fill memory that others may need.")

        stage = Stage(self._home, case.name, self._children, self.gpu)
        result = self._attempt(case, stage, min(case.limit_s, self._deadline - began))
        try:
            if stage.recorder:
                count = len(stage.stop_recording())
                result.checks.append(check("The recording opens", count, f"{count} snapshots"))
        finally:
            if survivors := self._children.end_all():
                result.checks.append(check("Its processes end when killed", False, f"PIDs {survivors} are left"))
        self._archive.add_folder(stage.folder)

        states = {each.state for each in result.checks}
        if result.state == "passed" and ("failed" in states or "passed" not in states):
            result.state = "failed" if "failed" in states else "skipped"
        result.seconds = round(time.monotonic() - began, 1)
        return result

    def _attempt(self, case: Case, stage: Stage, limit_s: float) -> CaseResult:
        result = CaseResult(case.name, case.about, "passed")
        try:
            with self._limits.within(limit_s):
                for each in case.run(stage):
                    result.checks.append(each)
        except TimedOut:
            whose = "Its own" if limit_s == case.limit_s else "The kit's"
            result.state, result.detail = "timed out", f"{whose} time was up after {limit_s:.0f} s."
        except Interrupted:
            result.state = "interrupted"
        except CaseError as error:
            result.state, result.detail = "failed", str(error)
        except Exception as error:
            (stage.folder / "traceback.log").write_text(traceback.format_exc())
            result.state, result.detail = "failed", f"The kit did not expect this: {error!r}. See traceback.log."
        return result
