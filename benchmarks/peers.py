"""mltop beside nvitop, nvtop and gpustat, on the same simulated node: python -m benchmarks.peers [PROCESSES...]

The peers are taken from PATH, and one that is missing is left out. It needs a quiet machine.
nvitop and nvtop are compared as screens, and gpustat for one-shot JSON. Children count, and mltop takes no stacks.
"""

import compileall
import contextlib
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import mltop
from benchmarks.busy_node import busy_node
from benchmarks.pseudo_terminal import InTerminal
from tests.standin.driver import Fault

WARM_UP_S, MEASURE_S, FILL_S, STARTS, KEYS = 20, 30, 30, 5, 40
_BIN = Path(sys.executable).parent
MLTOP = [_BIN / "mltop", "--no-stacks"]
# Each refreshes once a second. nvtop counts in tenths, and must not read the user's own settings.
MONITORS = {
    "mltop": MLTOP,
    "nvitop": ["nvitop", "--monitor", "--interval", "1"],
    "nvtop": ["nvtop", "--delay", "10", "--config-file", os.devnull],
}
ONE_SHOTS = {"mltop": [_BIN / "mltop", "--json"], "gpustat": ["gpustat", "--json"]}
PEERS = ("nvitop", "nvtop", "gpustat")
PROCESS_ROW, CPU = rb"train\.py", "CPU, % of a core"


def installed(commands):
    """Those that are on PATH, or else beside this Python."""
    path = os.pathsep.join([os.environ["PATH"], str(_BIN)])
    return {
        name: [found, *rest] for name, (first, *rest) in commands.items() if (found := shutil.which(first, path=path))
    }


def running_costs(commands, driver):
    """All run at once, so that the machine's drift strikes them alike."""
    with contextlib.ExitStack() as stack:
        programs = {name: stack.enter_context(InTerminal(command, driver.env)) for name, command in commands.items()}
        for each in programs.values():
            each.wait_for(PROCESS_ROW)
        time.sleep(WARM_UP_S)
        cpu_s = {name: each.cpu_s() for name, each in programs.items()}
        sent = {name: len(each.output) for name, each in programs.items()}
        time.sleep(MEASURE_S)
        figures = {
            CPU: lambda name, each: 100 * (each.cpu_s() - cpu_s[name]) / MEASURE_S,
            "To the terminal, kB/s": lambda name, each: (len(each.output) - sent[name]) / 1000 / MEASURE_S,
            "PSS, MiB": lambda _, each: each.pss_bytes() / 2**20,
        }
        return {title: {name: read(name, each) for name, each in programs.items()} for title, read in figures.items()}


def full_pss_mib(driver):
    """At a tenth of the interval, so that the history fills."""
    with InTerminal([*MLTOP, "--interval", "0.1"], driver.env) as ours:
        ours.wait_for(PROCESS_ROW)
        time.sleep(FILL_S)
        return ours.pss_bytes() / 2**20


def first_frame_s(command, driver):
    with InTerminal(command, driver.env) as program:
        return program.wait_for(PROCESS_ROW) - program.started


def one_shot_s(command, driver):
    began = time.monotonic()
    subprocess.run(command, env=os.environ | driver.env, stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - began


def in_turns(measure, commands, driver):
    turns = [{name: measure(command, driver) for name, command in commands.items()} for _ in range(STARTS)]
    return {name: median(turn[name] for turn in turns) for name in commands}


def key_times_ms(driver, *, hung):
    """Space pauses and resumes, which redraws the screen. The keys fall anywhere in a tick."""
    times = []
    with InTerminal(MLTOP, driver.env) as ours:
        ours.wait_for(PROCESS_ROW)
        driver.faults = {"*": Fault(hang=True)} if hung else {}
        time.sleep(4)
        for number in range(KEYS):
            time.sleep(random.uniform(0.05, 0.3))
            times.append(1000 * ours.answer_s(b" ", rb"LIVE" if number % 2 else rb"PAUSED"))
        driver.faults = {}
    return f"median {median(times):.0f}, longest {max(times):.0f}"


def print_row(count, title, ours, peers=None):
    """Each peer's figure is followed by mltop's as a multiple of it."""
    peers = peers or {}
    cells = (f"{peers[name]:.2f} ({ours / peers[name]:.2f})" if peers.get(name) else "" for name in PEERS)
    print(
        "|", " | ".join([str(count), title, ours if isinstance(ours, str) else f"{ours:.2f}", *cells]), "|", flush=True
    )


def main():
    compileall.compile_dir(Path(mltop.__file__).parent, quiet=1)  # as an installation does
    monitors, one_shots = installed(MONITORS), installed(ONE_SHOTS)
    for name in sorted({*PEERS} - {*monitors, *one_shots}):
        print(f"{name} is not on PATH, and is left out.", file=sys.stderr)
    print(f"| Processes | Figure | mltop | {' | '.join(PEERS)} |\n{'|---' * (3 + len(PEERS))}|")
    for count in map(int, sys.argv[1:] or (32, 320)):
        with busy_node(count) as driver:
            figures = {
                "First frame with data, s": in_turns(first_frame_s, monitors, driver),
                "One-shot --json, s": in_turns(one_shot_s, one_shots, driver),
                **running_costs(monitors, driver),
            }
            for title, values in figures.items():
                print_row(count, title, values["mltop"], values)
            print_row(count, "PSS with a full history, MiB", full_pss_mib(driver))
            for hung in (False, True):
                print_row(count, f"Key to repaint{', driver hung' * hung}, ms", key_times_ms(driver, hung=hung))
        with busy_node(count, awake=True) as driver:
            values = running_costs(monitors, driver)[CPU]
            print_row(count, "CPU when no process sleeps through a tick", values["mltop"], values)


if __name__ == "__main__":
    main()
