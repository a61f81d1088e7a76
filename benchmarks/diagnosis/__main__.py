"""Runs `mltop why` on real jobs with one planted fault each, and on healthy ones, and counts the right answers.

GPUs, RDMA ports and slow storage are simulated. It needs two quiet cores, the frameworks, `make cuda`, and root for
the network namespaces.
Run: python -m benchmarks.diagnosis [-k TEXT]... [--runs N] [--keep DIR | --stream DIR] [--list]
"""

import argparse
import itertools
import json
import os
import signal
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.diagnosis.case import Case, Setting, Weight
from benchmarks.diagnosis.cases import CASES, LONG_S
from benchmarks.diagnosis.stage import INTERRUPTED, CaseError, Stage, build_stand_ins
from mltop.diagnosis.checks import KINDS


class Result(NamedTuple):
    case: Case
    miss: str | None


def diagnose(stage: Stage, stem: str, keep: Path | None) -> str | None:
    output = stage.watch("why", "--json", "--duration", stage.case.duration_s)
    if keep:
        (keep / f"{stem}.json").write_text(output)
    return stage.case.miss(json.loads(output)["findings"])


def store_stream(stage: Stage, stem: str, folder: Path) -> None:
    case = stage.case
    (folder / f"{stem}.jsonl").write_text(stage.watch("--json", "--count", case.duration_s, "--sample-budget", 100))
    expectation = {"name": case.name, "setting": case.setting.value, "pids": stage.pids, "expected": case.expected}
    (folder / f"{stem}.json").write_text(json.dumps(expectation))


def run_case(case: Case, run: int, options: argparse.Namespace) -> Result:
    began, stem = time.monotonic(), f"{case.name}.{run}" if options.runs > 1 else case.name
    try:
        with Stage(case) as stage:
            stage.set_up()
            miss = store_stream(stage, stem, options.stream) if options.stream else diagnose(stage, stem, options.keep)
    except CaseError as error:
        miss = f"could not run: {error}"
    if not INTERRUPTED.is_set():
        sys.stderr.write(f"{stem} ({time.monotonic() - began:.0f} s): {miss or 'ok'}\n")
    return Result(case, miss)


def run_all(cases: list[Case], options: argparse.Namespace) -> list[Result]:
    """Light cases share the last core while those that need one core run. Those that need two run alone."""

    def lane(turns: Iterable[tuple[Case, int]], cores: set[int]) -> list[Result]:
        os.sched_setaffinity(0, cores)  # this thread's, which the processes that it starts inherit
        return [run_case(case, run, options) for case, run in turns if not INTERRUPTED.is_set()]

    turns = [(case, run) for run in range(1, options.runs + 1) for case in cases]
    light, one, two = ([turn for turn in turns if turn[0].weight is weight] for weight in Weight)
    long = [turn for turn in light if turn[0].duration_s >= LONG_S]
    short = iter([turn for turn in light if turn not in long])  # the first lane takes what is left when it is done
    cores = os.sched_getaffinity(0)
    with ThreadPoolExecutor(3) as pool:
        try:
            lanes = [
                pool.submit(lane, itertools.chain(one, short), cores),
                pool.submit(lane, short, {max(cores)}),
                pool.submit(lane, long, {max(cores)}),
            ]
            return [result for each in lanes for result in each.result()] + lane(two, cores)
        finally:
            INTERRUPTED.set()


def row(title: str, results: list[Result]) -> str:
    settings = ", ".join(each.value for each in Setting if any(result.case.setting is each for result in results))
    settings = settings.replace(f"{Setting.GPM.value}, {Setting.NO_GPM.value}", "simulated GPU with and without GPM")
    return f"| {title} | {settings} | {len(results)} | {sum(not result.miss for result in results)} |"


def report(results: list[Result]) -> None:
    planted, healthy = ([each for each in results if bool(each.case.fault) is wanted] for wanted in (True, False))
    print("| Planted | Settings | Runs | Right |\n|---|---|---|---|")
    for kind in KINDS:
        if of_kind := [each for each in planted if each.case.fault.kind == kind]:
            print(row(f"`{kind}`", of_kind))
    print(f"| **All faults** | | {len(planted)} | {sum(not each.miss for each in planted)} |")
    print(row("**Nothing** (right is no warning)", healthy))
    if misses := [each for each in results if each.miss]:
        print("\nMisses:\n", *(f"- {each.case.name}: {each.miss}" for each in misses), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("-k", action="append", metavar="TEXT", help="only cases whose name holds this; repeatable")
    parser.add_argument("--runs", type=int, default=1, metavar="N")
    parser.add_argument("--list", action="store_true", help="print the cases and exit")
    storing = parser.add_mutually_exclusive_group()
    storing.add_argument("--keep", type=Path, metavar="DIR", help="store what `why` prints for each case")
    storing.add_argument("--stream", type=Path, metavar="DIR", help="store each case's snapshots instead of judging")
    options = parser.parse_args()
    cases = [case for case in CASES if any(text in case.name for text in options.k or [""])]
    if not cases:
        parser.error("no case has such a name")
    if options.list:
        print(*(f"{case.name:48}{case.weight.name.lower():11}{case.command}" for case in cases), sep="\n")
        return
    if folder := options.keep or options.stream:
        folder.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    if any(case.setting in (Setting.GPM, Setting.NO_GPM) for case in cases):
        build_stand_ins()
    results = run_all(cases, options)
    if not options.stream:
        report(results)


if __name__ == "__main__":
    main()
