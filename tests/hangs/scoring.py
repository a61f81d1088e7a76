"""Compares what mltop says of a hanging job with the truth."""

import json
import time


def mistakes(case, finding, numbers, *, from_dumps=False):
    """Returns which of `cause`, `rank`, `number` and `line` are wrong. `numbers` is what `plant` returned."""
    fault, hang = case.fault, finding and finding["hang"]
    if not hang:
        return ["cause", "rank", "number", "line"]
    # A dump does not say where a rank stands, or which GPU has stopped.
    has_line = case.site and not (
        from_dumps and case.kind in ("sleep", "stuck-loader", "left-to-code", "left-to-destroy")
    )
    right = {
        "cause": hang["cause"] in fault.causes
        or (from_dumps and case.site and not has_line and hang["cause"] == "absent"),
        "rank": finding["ranks"] == case.culprits
        or (hang["cause"] == "transport" and case.odd_rank in finding["ranks"])
        or not case.culprits,
        "number": not case.numbered or numbers.get(hang["group"]) == hang["number"],
        "line": not has_line or finding["site"] == case.site,
    }
    return [name for name, is_right in right.items() if not is_right]


def alarms(watcher, job, seconds):
    """Yields the time so far and the job's warnings, for each snapshot that `mltop --json --watch` prints."""
    began = time.monotonic()
    while time.monotonic() - began < seconds:
        findings = json.loads(watcher.stdout.readline())["findings"]
        own = [each for each in findings if each["severity"] != "info" and set(each["pids"]) & set(job.pids)]
        yield time.monotonic() - began, own
