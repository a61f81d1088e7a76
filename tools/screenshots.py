"""Regenerates screenshots/ in tmux, from `mltop --demo`, a recording of it, and the capture of a real job."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

from tests.recordings import played, record
from tests.running import MLTOP, Programs
from tests.terminal import Terminal
from tools.picture import draw_screen

ROOT = Path(__file__).parents[1]
# Name: width, height, keys to press, and a word that shows that the screen is there.
SCREENS = {
    "overview": (156, 38, (), "Processes"),
    "overview-80x24": (80, 24, (), "Processes"),
    "overview-200x50": (200, 50, (), "Processes"),
    "findings": (110, 32, ("F",), "Advice"),
    "hang": (110, 20, ("F", "Enter"), "first difference"),
    "process": (160, 50, ("Enter",), "Operations"),
    "died": (150, 48, (), "Out of memory"),
    "network": (160, 56, ("N",), "Links"),
    "gpu": (160, 45, ("Tab", "Enter"), "Health"),
    "cluster": (150, 44, (), r"Rank 11 on demo2(.*\n)*.*rank 11 "),
    "replay": (140, 38, ("j", ">", ">"), "paused"),
    "capture": (120, 64, ("c", "y"), "Roofline"),
}
SCENES = {"cluster": ("cluster",), "hang": ("mismatch",), "died": ("out_of_memory", "--pid", "48216")}
READY = {"hang": "called all_gather", "died": "Operations"}
SETTLE_S = {"replay": 2, "cluster": 30}  # for their graphs to fill


def show_demo(name: str, tmux: Terminal) -> None:
    source = ("replay", record(tmux.folder / "run", played(count=600))) if name == "replay" else ("--demo",)
    source += SCENES.get(name, ())
    tmux.run(sys.executable, "-m", "mltop", *source)
    tmux.wait_for(READY.get(name, r"data \d+%"))


def show_job(tmux: Terminal, programs: Programs) -> None:
    job = programs.ready(MLTOP, "run", "--", sys.executable, ROOT / "tests/jobs/profiled.py")
    tmux.run(MLTOP, "--pid", job.pid)
    tmux.wait_for("Operations")


def main() -> None:
    """Arguments name the ones to make."""
    for name in sys.argv[1:] or SCREENS:
        width, height, keys, word = SCREENS[name]
        with (
            tempfile.TemporaryDirectory() as folder,
            Programs() as programs,
            contextlib.closing(Terminal(Path(folder), width, height)) as tmux,
        ):
            if name == "capture":
                show_job(tmux, programs)
            else:
                show_demo(name, tmux)
            tmux.press(*keys)
            tmux.wait_for(word)
            time.sleep(SETTLE_S.get(name, 0.3))
            picture = draw_screen(tmux.screen(colours=True), width)
        picture.save(ROOT / "screenshots" / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
