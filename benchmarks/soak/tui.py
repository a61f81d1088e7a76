"""Keeps the TUI running in a real terminal beside a churning node, and goes from screen to screen."""

import contextlib
import itertools
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.soak.churn import GPU_COUNT, Churn
from benchmarks.soak.gauges import Gauge
from tests.terminal import Terminal

_KEY_S, _KEYS_A_STEP = 0.8, 3
_SIZES = (100, 30), (80, 24), (120, 35), (60, 20)
# Each begins and ends on the overview. Zooming a panel gives it the focus.
_VISITS = {
    "process": "2 2 Home Enter 5 Escape T T w w w f f ] [ Escape",
    "newest process": "2 2 End Enter 5 Down Escape Escape",
    "GPU": "3 3 Enter ] ] Escape",
    "network": "N Down Enter Escape",
    "findings": "F Enter Escape",
    "help": "? NPage Escape",
    "environment": "2 2 Home e Escape",
    "tree, sort and filter": "t . t , / 1 Enter Escape",
    "pause": "Space Left Left Right Space",
}


def soak_tui(folder: Path, ticks: int) -> tuple[list[Gauge], Counter[str]]:
    """With how many things came and went. Ctrl-C ends it early."""
    log = folder / "gauges"
    log.touch()
    with contextlib.ExitStack() as cleanup:
        churn = cleanup.enter_context(contextlib.closing(Churn(folder)))
        variables = churn.driver.env | {"PYTHONPATH": os.pathsep.join(sys.path)}
        terminal = cleanup.enter_context(contextlib.closing(Terminal(folder, *_SIZES[0], env=variables)))
        # With only the stand-in's GPUs chosen, nobody else's process is sampled.
        terminal.run(sys.executable, "-m", "benchmarks.soak.gauged_tui", log, churn.sysfs, *range(GPU_COUNT))
        terminal.wait_for("q quit")
        cleanup.enter_context(contextlib.suppress(KeyboardInterrupt))
        presses, sizes = itertools.count(1), itertools.cycle(_SIZES)
        while not any(row["gauge"][0] >= ticks for row in _read_log(log)):
            for keys in _VISITS.values():
                for key in keys.split():
                    terminal.press(key)
                    time.sleep(_KEY_S)
                    if next(presses) % _KEYS_A_STEP == 0:
                        churn.step()
                churn.made["visits to screens"] += 1
                _go_back(terminal)
            terminal.resize(*next(sizes))
        terminal.press("q")
        terminal.wait_for("^status=0")
    rows = _read_log(log)
    churn.made["processes with a profile"] = len({pid for row in rows for pid in row["sampled"]})
    return [Gauge(*row["gauge"]) for row in rows], churn.made


def _go_back(terminal: Terminal) -> None:
    """What a key opens depends on what is there at that moment."""
    while "›" in (screen := terminal.screen()).partition("\n")[0]:
        terminal.press("Escape")
    if "status=" in screen:
        sys.exit(f"mltop has ended:\n{screen}")


def _read_log(log: Path) -> list[dict[str, list]]:
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]]
