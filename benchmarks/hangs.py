"""Makes real jobs hang as tests/hangs/cases.py lists, and scores the cause, rank, number and line that mltop names.

Each job is watched from before its hang, then by an mltop that starts later, and last judged from its dumps. NCCL jobs
run PyTorch's CUDA build on simulated GPUs. Two hosts are namespaces, and need root.
Run: python -m benchmarks.hangs [--hosts 2] [--sample N] [PATTERN]
"""

import argparse
import functools
import json
import random
import re
import shutil
import statistics
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from tests import running
from tests.hangs.cases import Case, all_cases
from tests.hangs.hanging import HangingJob, Hosts
from tests.hangs.scoring import alarms, mistakes

PARTS = ("cause", "rank", "number", "line")
WARM_UP_S, GOAL_S, PATIENCE_S, HEALTHY_S = 4, 10, 14, 20


class Result(NamedTuple):
    view: str  # "before", "late" or "dumps"
    healthy: bool
    wrong: list[str]
    seconds: float | None  # until the finding named a collective
    said: str


def first_verdict(view: str, watcher: Any, job: HangingJob, numbers: dict[str, int]) -> Result:
    """Score the first finding that names a collective. A healthy job must never draw one, nor `stalled`."""
    healthy, said = not job.case.fault.causes, ""
    for seconds, found in alarms(watcher, job, HEALTHY_S if healthy else PATIENCE_S):
        for finding in found:
            said = describe(finding)
            if healthy and finding["kind"] in ("stalled", "straggler", "rank_lost"):
                return Result(view, healthy, ["alarm"], seconds, said)
            if finding["hang"]:
                return Result(view, healthy, mistakes(job.case, finding, numbers), seconds, said)
    return Result(view, healthy, [] if healthy else list(PARTS), None, said)


def describe(finding: dict[str, Any]) -> str:
    cause = finding["hang"]["cause"] if finding["hang"] else finding["kind"]
    return f"[{cause} {finding['ranks']} {Path(finding['site'] or '-').name}] {finding['summary']}"


def run_case(job: HangingJob, late_s: float) -> Iterator[Result]:
    watch = running.MLTOP, "--json", "--watch", *job.target
    with running.Programs() as programs:
        watcher = programs.ready(*watch, env=job.env)
        deque(alarms(watcher, job, WARM_UP_S), 0)
        numbers, planted_at = job.plant(), time.monotonic()
        yield first_verdict("before", watcher, job, numbers)
    if job.case.kind in ("healthy", "uneven-stages"):
        return
    time.sleep(max(planted_at + late_s - time.monotonic(), 0))
    with running.Programs() as programs:
        yield first_verdict("late", programs.start(*watch, env=job.env), job, numbers)
    if job.case.fault.causes:
        found = json.loads(running.run("why", "--json", *job.dump()).stdout)["findings"]
        wrong = mistakes(job.case, found[0] if found else None, numbers, from_dumps=True)
        yield Result("dumps", False, wrong, None, describe(found[0]) if found else "")


def score_case(hosts: Hosts, options: argparse.Namespace, case: Case) -> list[Result]:
    variables = {} if options.spin else {"SIMULATED_BLOCKING_SYNC": 1}
    with tempfile.TemporaryDirectory() as folder, HangingJob(hosts, case, Path(folder), variables) as job:
        results = list(run_case(job, options.late))
        if options.keep and any(each.wrong for each in results):
            (options.keep / case.name).mkdir(parents=True, exist_ok=True)
            for path in job.dump():
                shutil.copy2(path, options.keep / case.name)
    for each in results:
        after = f"{each.seconds:4.1f} s" if each.seconds else ""
        outcome = f"WRONG {', '.join(each.wrong)}: {each.said}" if each.wrong else "right"
        print(f"{case.name:38} {each.view:6} {after:6} {outcome}", flush=True)
    return results


def run_cases(cases: list[Case], options: argparse.Namespace) -> Iterator[Result]:
    for backend in sorted({each.backend for each in cases}):
        with Hosts(backend, options.hosts) as hosts, ThreadPoolExecutor(options.jobs) as pool:
            own = (each for each in cases if each.backend == backend)
            for results in pool.map(functools.partial(score_case, hosts, options), own):
                yield from results


def print_totals(results: list[Result]) -> None:
    views = defaultdict(list)
    for each in results:
        views[each.view].append(each)
    print(f"\n| View | Hangs | {' | '.join(PARTS)} | All, in {GOAL_S} s | Median | Longest | Healthy jobs | Alarms |")
    print("|---" * 11 + "|")
    for view, scored in views.items():
        hangs, healthy = [each for each in scored if not each.healthy], [each for each in scored if each.healthy]
        right = [sum(part not in each.wrong for each in hangs) for part in PARTS]
        in_time = sum(not each.wrong and (each.seconds or 0) <= GOAL_S for each in hangs)
        seconds = [each.seconds for each in hangs if each.seconds]
        times = [f"{pick(seconds):.1f} s" if seconds else "" for pick in (statistics.median, max)]
        cells = view, len(hangs), *right, in_time, *times, len(healthy), sum(bool(each.wrong) for each in healthy)
        print(f"| {' | '.join(map(str, cells))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="picks cases by name, such as ^fsdp2-4-.*-0")
    parser.add_argument("--hosts", type=int, choices=(1, 2), default=1)
    parser.add_argument("--sample", type=int, metavar="N", help="run N of them, always the same")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="run N at once")
    parser.add_argument("--late", type=float, default=12, metavar="SECONDS", help="age of the hang at the late start")
    parser.add_argument("--spin", action="store_true", help="waits spin as CUDA's do, which takes a core for each rank")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="save the dumps of wrong verdicts")
    options = parser.parse_args()
    cases = [each for each in all_cases() if re.search(options.pattern, each.name)]
    cases = random.Random(0).sample(cases, min(options.sample, len(cases))) if options.sample else cases
    print_totals(list(run_cases(cases, options)))


if __name__ == "__main__":
    main()
