"""Regenerates screenshots/ from `mltop --demo`, running in tmux."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

from tests.terminal import Terminal
from tools.picture import draw_screen

# Name: width, height, keys to press, and a word that shows that the screen is there.
SCREENS = {
    "overview": (140, 38, (), "Processes"),
    "overview-80x24": (80, 24, (), "Processes"),
    "overview-200x50": (200, 50, (), "Processes"),
    "findings": (110, 26, ("F",), "Advice"),
    "process": (160, 50, ("Enter",), "Operations"),
    "network": (160, 50, ("N",), "Links"),
    "gpu": (160, 45, ("Up", "Home", "Enter"), "Health"),
}


def main() -> None:
    for name, (width, height, keys, word) in SCREENS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.closing(Terminal(Path(folder), width, height)) as tmux:
            tmux.run(sys.executable, "-m", "mltop", "--demo")
            tmux.wait_for(r"data \d+%")
            tmux.press(*keys)
            tmux.wait_for(word)
            time.sleep(0.3)
            picture = draw_screen(tmux.screen(colours=True), width)
        picture.save(Path(__file__).parents[1] / "screenshots" / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
