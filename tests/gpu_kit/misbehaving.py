"""Runs cases that go wrong in every way, and prints their results. The runner takes over its process's signals."""

import dataclasses
import json
import subprocess
import sys
import time
from pathlib import Path

from tools.gpu_kit.archive import Archive
from tools.gpu_kit.limits import Limits
from tools.gpu_kit.privacy import Scrubber
from tools.gpu_kit.results import check, skip
from tools.gpu_kit.runner import Case, Runner


def raises(stage):
    yield check("before", True, "")
    raise KeyError("field")


def hangs(stage):
    """It leaves an orphan in a session of its own, which ignores SIGTERM."""
    orphan = subprocess.check_output(["sh", "-c", "trap '' TERM; setsid sleep 60 >/dev/null 2>&1 & echo $!"])
    yield check("orphan", True, int(orphan))
    time.sleep(60)


def job_dies(stage):
    stage.launch("missing.py").wait_until_ready()
    yield check("after", True, "")


def fails(stage):
    yield from (check("one", False, ""), check("two", True, ""))


def skips(stage):
    yield skip("one", "")


def passes(stage):
    yield from (check("one", True, ""), skip("two", ""))


if __name__ == "__main__":
    home = Path(sys.argv[1])
    inherited = subprocess.Popen(["sleep", "60"], stdout=subprocess.DEVNULL)
    runner = Runner(home, Archive(home / "archive.zip", Scrubber.for_this_machine(home)), Limits(), float("inf"))
    cases = [Case(each.__name__, "", each) for each in (raises, hangs, job_dies, fails, skips, passes)]
    cases[1] = dataclasses.replace(cases[1], limit_s=2)
    results = {case.name: dataclasses.asdict(runner.run(case)) for case in cases}
    print(json.dumps({"cases": results, "inherited_lives": inherited.poll() is None}))
    inherited.kill()
