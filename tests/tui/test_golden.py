"""The main screens of the demo, as text. To rewrite them: MLTOP_UPDATE_GOLDEN=1 pytest tests/tui/test_golden.py"""

import os
from pathlib import Path

import pytest

from tests.tui.scripted import using

GPU = ("tab", "enter")
SCREENS = {
    "overview-40x10": (),
    "overview-80x24": (),
    "overview-200x50": (),
    "ascii-80x24": (),
    "tree-120x35": ("t",),
    "findings-80x24": ("F",),
    "process-40x10": ("enter",),
    "process-80x24": ("enter",),
    "process-160x45": ("enter",),
    "flame-100x16": ("enter", "5", "down"),
    "threads-100x16": ("enter", "T"),
    "gpu-80x24": GPU,
    "gpu-120x35": GPU,
    "network-80x24": ("N",),
    "collectives-80x24": ("N", "5"),
    "network-160x50": ("enter", "N"),
    "signal-80x24": ("k",),
    "help-100x70": ("h",),
}


@pytest.mark.parametrize("name", SCREENS)
async def test_the_demo_looks_as_recorded(name):
    kind, _, size = name.partition("-")
    golden = Path(__file__).with_name("golden") / f"{name}.txt"
    async with using(*map(int, size.split("x")), ascii_only=kind == "ascii") as user:
        await user.press(*SCREENS[name])
        if os.environ.get("MLTOP_UPDATE_GOLDEN"):
            golden.write_text(user.text, encoding="utf-8")
        assert user.text == golden.read_text(encoding="utf-8")
