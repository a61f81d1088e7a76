"""The kit's command line, and a run from its first case to its archive."""

import argparse
import contextlib
import dataclasses
import fnmatch
import json
import os
import sys
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from tools.gpu_kit.archive import Archive
from tools.gpu_kit.cases.setup import Setup
from tools.gpu_kit.cases.table import CASES
from tools.gpu_kit.limits import Limits
from tools.gpu_kit.privacy import Scrubber
from tools.gpu_kit.results import Results, describe, describe_case, describe_totals
from tools.gpu_kit.runner import Case, Runner

FAILED, REFUSED = 1, 2
_TIME_LIMIT_S = 480
_CLOSING_S = 20  # for unpacking the kit, ending the last case and writing the results


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Test mltop on this machine's GPU, and leave one archive. Run it with a Python that has PyTorch.",
        epilog="cases:\n" + "\n".join(f"  {case.name:<21}{case.about}" for case in CASES),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("-o", "--output", type=Path, default=Path(), metavar="FOLDER", help="where the archive goes (default: here)")
    add("--only", type=select_cases, default=CASES, metavar="CASES", help="names or globs, separated by commas")
    add("--time-limit", type=int, default=_TIME_LIMIT_S, metavar="SECONDS", help="for the whole run (%(default)s)")
    add("--even-if-busy", action="store_true", help="run although somebody else uses the GPU, and slow them down")
    options = parser.parse_args()
    if options.time_limit <= _CLOSING_S:
        parser.error(f"--time-limit must be over {_CLOSING_S}")
    return options


def select_cases(patterns: str) -> list[Case]:
    names = set()
    for pattern in patterns.split(","):
        if not (matches := fnmatch.filter((case.name for case in CASES), pattern)):
            raise argparse.ArgumentTypeError(f"no case is named {pattern!r}. --help lists them")
        names.update(matches)
    return [case for case in CASES if case.name in names]


def main(home: Path, manifest: dict[str, Any]) -> int:
    """Run the kit, which is unpacked in `home`, and return the exit status."""
    options, limits = parse_arguments(), Limits()
    began, now = time.monotonic(), datetime.now(timezone.utc)
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        archive = Archive(options.output / f"mltop-gpu-{now:%Y%m%d-%H%M%S}.zip", Scrubber.for_this_machine(home))
    except OSError as error:
        print(f"Cannot write to {options.output}: {error.strerror}. Name another folder with -o.", file=sys.stderr)
        return REFUSED

    results = Results(now.isoformat(timespec="seconds"), manifest)
    runner = Runner(home, archive, limits, began + options.time_limit - _CLOSING_S)
    setup = Setup(results, options.even_if_busy)
    say(f"Testing mltop on this machine's GPU, for at most {options.time_limit} s. Ctrl-C keeps what is done by then.")
    try:
        for case in [Case("setup", "PyTorch has a GPU, and nobody else uses it", setup.run, 90), *options.only]:
            results.cases.append(runner.run(case))
            say(describe_case(results.cases[-1], every_check=False))
            if not setup.may_go_on:
                results.warnings.append("Nothing was tested, because the setup did not succeed.")
                break
    finally:
        results.seconds = round(time.monotonic() - began, 1)
        write_results(results, archive)
    say(f"\n{describe_totals(results)}\nThe archive: {archive.path}")
    if limits.stop_signal:
        return 128 + limits.stop_signal
    if not setup.may_go_on:
        return REFUSED
    return 0 if all(case.state in ("passed", "skipped") for case in results.cases) else FAILED


def write_results(results: Results, archive: Archive) -> None:
    unfinished = [case.name for case in results.cases[1:] if case.state in ("timed out", "interrupted", "not run")]
    if unfinished:
        results.warnings.append(f"Some cases did not finish. To run them: --only {','.join(unfinished)}")
    if archive.left_out:
        results.warnings.append(f"The archive had no room for {', '.join(archive.left_out)}.")
    archive.add_result("results.json", json.dumps(dataclasses.asdict(results)))
    archive.add_result("results.txt", describe(results))


def say(text: str) -> None:
    """Print a line. A terminal or pipe that has closed must not cost the archive."""
    with contextlib.suppress(OSError):
        os.write(1, f"{text}\n".encode(errors="replace"))
