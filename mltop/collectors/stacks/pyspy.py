"""Finds py-spy, runs it, and explains its failures."""

import math
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from datetime import datetime, timezone
from typing import IO, cast

from mltop.collectors.stacks.chrometrace import parse_window
from mltop.collectors.stacks.ptrace import explain_denial
from mltop.model.process import ProcessKey
from mltop.model.readings import Gap, SourceError, StackWindow

OUTPUT_LIMIT_BYTES = 64 * 2**20
# How long py-spy goes on when mltop is killed and cannot end the window.
_ORPHAN_S = 3
_TRIAL_S = 0.2
_WAITER = "import sys; print(flush=True); sys.stdin.read()"
_OPTIONS = (
    "--format=chrometrace",
    "--output=/proc/self/fd/1",
    "--nonblocking",
    "--idle",
    "--threads",
    "--full-filenames",
)


def find_pyspy() -> str:
    # `sudo` resets PATH, so look where this installation keeps its programs first.
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.path.dirname(sys.argv[0])]
    found = shutil.which("py-spy", path=os.pathsep.join(filter(os.path.isabs, folders))) or shutil.which("py-spy")
    if found is None:
        raise SourceError("unavailable", f"py-spy is not installed. Run: {sys.executable} -m pip install py-spy")
    return found


def not_python(pid: int) -> Gap:
    return Gap(
        "unavailable", f"Not a Python process. Only Python has stacks to sample; for PID {pid}, try perf or gdb."
    )


def explain_failure(pid: int, output: str, status: int) -> Gap | None:
    """Return why py-spy failed, or None if there is nothing to report, as when the process has exited."""
    if status == -signal.SIGINT or not os.path.exists(f"/proc/{pid}/maps"):
        return None
    if "permission denied" in output.lower() or "not permitted" in output:
        return explain_denial(pid)
    if "Failed to find python version" in output:
        return not_python(pid)
    reason = output.strip().partition("\n")[0].removeprefix("Error: ")[:200] or f"status {status}"
    return Gap("failed", f"py-spy failed on PID {pid}: {reason.rstrip('.')}. A newer py-spy may support it.")


class PySpyProcess:
    """A py-spy child whose CPU time is measured. Popen's own `wait` and `kill` would reap it, and lose that time."""

    def __init__(self, command: list[str], stderr: int) -> None:
        self._reaping = threading.Lock()
        self.cpu_s = 0.0
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env={},
            start_new_session=True,  # keys such as Ctrl-Z must not reach it
        )
        self.stdout = cast(IO[bytes], self._child.stdout)

    def send_signal(self, number: signal.Signals) -> None:
        with self._reaping:
            if self._child.returncode is None:
                os.kill(self._child.pid, number)

    def wait(self) -> int:
        """Return the exit status, and set `cpu_s`."""
        os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOWAIT)
        with self._reaping:
            _, status, usage = os.wait4(self._child.pid, 0)
            self._child.returncode = os.waitstatus_to_exitcode(status)
        self.cpu_s = usage.ru_utime + usage.ru_stime
        return self._child.returncode


class PySpyRun(PySpyProcess):
    """One `py-spy record`, which samples one process for one window."""

    def __init__(self, program: str, process: ProcessKey, rate_hz: int, window_s: float) -> None:
        self._target = process
        self._output = b""
        self._started_at = time.monotonic()
        limits = (f"--pid={process[0]}", f"--rate={rate_hz}", f"--duration={math.ceil(window_s) + _ORPHAN_S}")
        super().__init__([program, "record", *limits, *_OPTIONS, "--type-check"], subprocess.STDOUT)

    def wait_until_sampling(self) -> bool:
        """Return True once py-spy samples, or False if it gave up."""
        while line := self.stdout.readline(OUTPUT_LIMIT_BYTES - len(self._output)):
            if b"Sampling process" in line:
                return True
            self._output += line
        return False

    def finish(self) -> StackWindow | Gap | None:
        """End the window, and return it or why it failed. The result is None if the process has exited."""
        self.send_signal(signal.SIGINT)  # any other signal loses the samples
        with self.stdout:
            self._output += self.stdout.read(OUTPUT_LIMIT_BYTES)
        if too_large := len(self._output) >= OUTPUT_LIMIT_BYTES:
            self.send_signal(signal.SIGKILL)
        status = self.wait()
        if too_large:
            return Gap(
                "failed", f"Its stacks fill over {OUTPUT_LIMIT_BYTES >> 20} MiB a window. Lower --sample-budget."
            )
        window = parse_window(self._output, self._target, self._started_at)
        return window or explain_failure(self._target[0], self._output.decode(errors="replace"), status)


def try_sampling() -> Gap | None:
    """Return why sampling a new process fails, or None. As py-spy's sibling, it is a real job to Yama."""
    try:
        program = find_pyspy()
    except SourceError as error:
        return error.gap
    with subprocess.Popen(
        [sys.executable, "-I", "-c", _WAITER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout
        child.stdout.readline()
        run = PySpyRun(program, (child.pid, datetime.now(timezone.utc)), 100, _TRIAL_S)
        if run.wait_until_sampling():
            time.sleep(_TRIAL_S)
        result = run.finish()
    if isinstance(result, Gap):
        return Gap(result.state, result.detail.replace(f"--pid {child.pid}", "--pid PID"))
    return (
        None if result and result.samples else Gap("failed", "py-spy started but took no samples. Please report this.")
    )
