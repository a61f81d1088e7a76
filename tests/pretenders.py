"""Cheap stand-ins for ML processes, and snapshots of them that are taken exactly when a test says."""

import sys
import time
from datetime import datetime, timezone

from mltop.analysis.assembler import Assembler
from mltop.analysis.jobs.attachment import Attachment
from mltop.analysis.jobs.environment import RANK_NAMES
from mltop.analysis.jobs.memberships import GROUP_THREADS, VARIABLES
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.collectors.processes.collector import ProcessCollector
from mltop.model.readings import Readings
from tests.running import JOBS


class Pretenders:
    """Only these count as ML processes here, whatever else runs on the machine."""

    def __init__(self, programs, folder):
        self._programs = programs
        self._library = folder / "libpretend.so"
        self._library.write_text("a framework")
        libraries = {str(self._library).lstrip("/"): "pytorch"}
        self.collector = ProcessCollector(libraries, VARIABLES, GROUP_THREADS, RANK_NAMES, folder)
        self._assembler = Assembler(load_ruleset(), Attachment(()))

    def start(self, *arguments, **variables):
        environment = {name: str(value) for name, value in variables.items()}
        return self._programs.ready(
            sys.executable, "-S", JOBS / "pretender.py", self._library, *arguments, env=environment
        )

    def snapshot(self):
        processes = self.collector.read((), ())
        readings = Readings(time=datetime.now(timezone.utc), now=time.monotonic(), hostname="here", processes=processes)
        return self._assembler.assemble(readings)

    def process(self, child):
        return next(each for each in self.snapshot().processes if each.pid == child.pid)


def tell(child, code):
    """Returns when the pretender has run the code."""
    child.stdin.write(code.encode() + b"\n")
    child.stdin.flush()
    assert child.stdout.readline(), "the program ended"
