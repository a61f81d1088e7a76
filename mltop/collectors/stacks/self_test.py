"""Tests that py-spy can sample here, on a process that it starts for the purpose."""

import subprocess
import sys
import time
from datetime import datetime, timezone

from mltop.collectors.stacks.pyspy import PySpyRun, find_pyspy
from mltop.model.readings import Gap, SourceError

_WINDOW_S = 0.2
_WAITER = "import sys; print(flush=True); sys.stdin.read()"


def try_sampling() -> Gap | None:
    """Return why sampling fails, or None. The process is py-spy's sibling, so Yama treats it as a real job."""
    try:
        program = find_pyspy()
    except SourceError as error:
        return error.gap
    with subprocess.Popen(
        [sys.executable, "-I", "-c", _WAITER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout
        child.stdout.readline()
        run = PySpyRun(program, (child.pid, datetime.now(timezone.utc)), 100, _WINDOW_S)
        if run.wait_until_sampling():
            time.sleep(_WINDOW_S)
        result = run.finish()
    if isinstance(result, Gap):
        return Gap(result.state, result.detail.replace(f"--pid {child.pid}", "--pid PID"))
    return (
        None if result and result.samples else Gap("failed", "py-spy started but took no samples. Please report this.")
    )
