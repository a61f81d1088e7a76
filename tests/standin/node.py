"""The installed mltop on a stand-in driver."""

import json
import sys

from tests import running
from tests.standin.driver import Driver, Gpu

_ATTEMPTS = 5
# Where a real driver is installed, mltop believes only a process that holds its device.
CLIENT = "import os; os.path.exists('/dev/nvidiactl') and os.open('/dev/nvidiactl', 0); print(flush=True); input()"


def client(programs, *arguments, **options):
    """A process for the driver to list."""
    return programs.ready(sys.executable, "-c", CLIENT, *arguments, **options)


def patiently(attempt, in_time):
    """One-shot output does not wait for a source that is late, and on a loaded machine any can be."""
    for _ in range(_ATTEMPTS):
        if in_time(result := attempt()):
            break
    return result


def a100(**figures):
    return Gpu(name="NVIDIA A100-SXM4-80GB", gpm=None, **figures)


class Node:
    def __init__(self, folder, *gpus, **options):
        self.driver = Driver(folder, list(gpus), **options)
        self.env = self.driver.env

    def snapshot(self, *arguments, stalled=(), **options):
        """`stalled` names the sources that are meant to be late."""

        def in_time(snapshot):
            return {each["name"] for each in snapshot["sources"] if each["state"] == "stalled"} <= set(stalled)

        return patiently(lambda: running.snapshot("--no-stacks", *arguments, env=self.env, **options), in_time)

    def run(self, *arguments, **options):
        def in_time(done):
            return not any(word in done.stdout + done.stderr for word in ("stalled", "not finished", "No answer"))

        return patiently(lambda: running.run(*arguments, env=self.env, **options), in_time)

    def table(self, *arguments):
        done = self.run("--once", *arguments, prefix=("env", "COLUMNS=200", "LC_ALL=C.UTF-8"))
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def json(self, *arguments):
        done = self.run(*arguments, "--json")
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    def watcher(self, programs, *arguments):
        return programs.watcher("--no-stacks", *arguments, env=self.env)
