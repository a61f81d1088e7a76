import shlex
import signal
import subprocess
import time

import psutil
import pytest

from tests.running import MLTOP, eventually, until
from tests.standin.driver import Driver, Gpu, Proc

pytestmark = pytest.mark.live


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda n: n.name)
def test_children_end_with_mltop_and_the_job_runs_on(programs, tmp_path, number):
    job = programs.sleeper()
    driver = Driver(tmp_path, gpus=[Gpu(processes=[Proc(job.pid)])])
    watcher = programs.watcher("--pid", job.pid, env=driver.env, stderr=subprocess.PIPE, preexec_fn=_default_signals)
    until(watcher, lambda found: found["gpus"] and found["processes"][0]["profile"])
    children = programs.descendants(watcher)
    assert len(children) >= 2, "the NVML reader and py-spy"

    watcher.send_signal(number)

    assert watcher.wait(15) == (-number if number == signal.SIGKILL else 128 + number)
    eventually(lambda: all(map(gone, children)), timeout_s=15)
    assert watcher.stderr.read() == b""
    assert psutil.Process(job.pid).status() == psutil.STATUS_SLEEPING


def _default_signals():
    """A shell's background jobs inherit an ignored SIGINT, and nohup's an ignored SIGHUP."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def test_a_reader_that_leaves_ends_it_quietly():
    command = f"set -o pipefail; {shlex.quote(MLTOP)} --json --watch --no-stacks -i 0.1 | head -1"
    done = subprocess.run(["bash", "-c", command], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr, done.stdout.count(b"\n")) == (0, b"", 1)


def test_the_job_is_never_stopped_or_even_woken(programs):
    job = psutil.Process(programs.sleeper().pid)
    time.sleep(0.2)
    switches = job.num_ctx_switches()
    watcher = programs.watcher("--pid", job.pid)
    until(watcher, lambda found: (found["processes"][0]["profile"] or {"samples": 0})["samples"] > 100)
    assert job.num_ctx_switches() == switches
