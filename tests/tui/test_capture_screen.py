"""The `c` and `C` keys. All GPU figures here are synthetic."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from mltop.feeds.feed import FeedError
from mltop.model.capture import Capture
from tests.outputs import captures
from tests.running import JOBS, MLTOP, eventually
from tests.tui.scripted import SLOW_RANK, demo, using


def on_the_process(width=100, height=30, *, simulated=False, **settings):
    snapshots = [replace(each, simulated=simulated) for each in demo()[-2:]]
    return using(width, height, snapshots, pids=(SLOW_RANK,), **settings)


async def capture(user, outcome, expected):
    await user.press("c", "y")
    user.feed.outcomes.put(outcome)
    await user.see(expected)


async def test_it_asks_first_and_then_shows_the_result():
    async with on_the_process() as user:
        assert "c capture" in user.lines[-1] and "last capture" not in user.lines[-1]
        await user.see("The job runs slower", "c")
        await user.see("Nothing was done", "enter")
        assert user.feed.op_captures == []
        await capture(user, captures.one_rank(), "Ops by device time")
        assert user.feed.op_captures == [SLOW_RANK]
        text = re.sub(r"captured at \S+", "captured at 00:00:00", user.text)
        golden = Path(__file__).with_name("golden") / "capture-synthetic-100x30.txt"
        if os.environ.get("MLTOP_UPDATE_GOLDEN"):
            golden.write_text(text, encoding="utf-8")
        assert text == golden.read_text(encoding="utf-8")


async def test_the_result_scrolls_follows_the_size_and_outlasts_its_screen():
    async with on_the_process(60, 20) as user:
        await capture(user, captures.one_rank(), "Device time")
        await user.see("Counted:", "end")
        assert "FLOP/B" not in user.text
        await user.pilot.resize_terminal(140, 20)
        await user.see("FLOP/B", "end")
        await user.see("C last capture", "escape")
        await user.see("Processes", "escape")
        await user.see("Device time", "C")
        await user.see("Processes", "C")
        assert user.feed.op_captures == [SLOW_RANK]


async def test_keys_work_meanwhile_and_the_result_takes_over_no_other_screen():
    async with on_the_process() as user:
        await user.see("no capture yet", "C")
        await user.see("CAPTURING OPS", "c", "y")
        await user.see("is still running", "c")
        await user.see(f"Capturing PID {SLOW_RANK}", "C")
        await user.see("Quit mltop", "escape", "h")
        user.feed.outcomes.put(captures.one_rank())
        await user.see("is ready. C shows it")
        assert "Quit mltop" in user.text
        await user.see("Ops by device time", "C")
        await user.press("escape", "escape")
        assert "CAPTURING" not in user.text and user.feed.op_captures == [SLOW_RANK]


@pytest.mark.parametrize(
    ("outcome", "reason"),
    [
        (Capture(processes=(captures.HUNG,)), "It does not answer."),
        (FeedError("The host is gone."), "The host is gone."),
        (KeyError("x"), "Unexpected KeyError('x')"),
    ],
)
async def test_a_failure_says_why_and_keeps_the_result_before_it(outcome, reason):
    async with on_the_process() as user:
        await capture(user, captures.one_rank(), "Device time")
        await user.press("escape")
        await capture(user, outcome, f"No capture of PID {SLOW_RANK}: {reason}")
        assert "The capture before that" in user.text and "Device time" in user.text


async def test_the_demo_refuses_before_it_asks():
    async with on_the_process(simulated=True) as user:
        await user.see("is simulated", "c")
        await user.press("y")
        assert user.feed.op_captures == []


async def test_readonly_neither_offers_nor_starts_one():
    async with on_the_process(readonly=True) as user:
        assert "capture" not in user.lines[-1]
        await user.see("--readonly", "c")
        await user.press("y")
        assert user.feed.op_captures == []


@pytest.mark.slow
def test_what_reads_and_draws_a_capture_is_not_loaded_at_start():
    code = "import sys, mltop.tui.app, mltop.feeds.live.feed; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    stages = {f"mltop.{stage}.capture" for stage in ("collectors", "analysis", "feeds", "views", "outputs.text")}
    assert "mltop.tui.captures" in loaded and not stages & set(loaded)


def test_a_real_job_is_captured_and_outlasts_a_quit_in_mid_capture(programs, terminal):
    job = programs.ready(MLTOP, "run", "--", sys.executable, JOBS / "profiled.py")
    steps = []
    threading.Thread(target=steps.extend, args=(job.stdout,), daemon=True).start()
    tmux = terminal(80, 24)
    tmux.run(MLTOP, "--pid", job.pid, "--ascii")
    tmux.wait_for(f"{job.pid} .*profiled")
    tmux.type("cy")
    screen = tmux.wait_for(r"GFLOP/s +aten::mm", timeout_s=90)
    assert screen.isascii()
    tmux.press("Escape")
    tmux.wait_for("c capture")
    tmux.type("cy")
    tmux.wait_for("CAPTURING OPS|captured at")  # a busy machine may look too late
    tmux.press("q")
    tmux.wait_for("status=0")
    at_the_quit = len(steps)
    eventually(lambda: len(steps) > at_the_quit + 5)
