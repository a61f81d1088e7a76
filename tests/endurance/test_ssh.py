"""Whatever befalls the connection or the clock, recording goes on, nothing spins or stays behind, and the job runs."""

import contextlib
import functools
import itertools
import json
import re
import time
from pathlib import Path

import psutil
import pytest

from mltop.recording.limits import RecordingError
from mltop.recording.reader import Recording
from tests import needs
from tests.cluster.machines import Machines
from tests.cluster.sshd import start_sshd
from tests.endurance.login import Login
from tests.recordings import read
from tests.running import eventually, run

pytestmark = pytest.mark.live

SAMPLED = r"window, \d+ samples"
JUMP_S = 5 * 3600
# One window of such stacks is more than a pipe holds.
DEEP_STACKS = """
import threading, time
def descend(depth): return descend(depth - 1) if depth else time.sleep(0.05)
def train():
    while True: descend(100), time.sleep(0.05)
threading.Thread(target=train, daemon=True).start()
"""
FAKED_WALL_CLOCK = (
    "LD_PRELOAD=/usr/$LIB/faketime/libfaketimeMT.so.1",
    "FAKETIME_CACHE_DURATION=1",
    "FAKETIME_DONT_FAKE_MONOTONIC=1",
    "FAKETIME_FORCE_MONOTONIC_FIX=0",  # with it, a thread that waits for Python's lock spins
    "NO_FAKE_STAT=1",
)


@pytest.fixture(scope="module")
def machines():
    with Machines(1) as started:
        start_sshd(started)
        yield started


@pytest.fixture
def login(machines, programs, terminal):
    with contextlib.closing(Login(machines["node1"], machines.home, programs, terminal(120, 35))) as opened:
        yield opened


def watching(login):
    return "--pid", login.job_pid, "--interval", 0.25


def rests(process):
    """One that spins always has a thread that is ready to run, however loaded the machine is."""
    with contextlib.suppress(OSError):
        threads = Path(f"/proc/{process.pid}/task").iterdir()
        return all((each / "stat").read_text().rpartition(") ")[2][0] != "R" for each in threads)
    return False


def waits_in(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process.pid}/wchan").read_text()
    return ""


def recorded(path):
    with contextlib.suppress(RecordingError):
        return read(path)[0]
    return []


def await_samples(path):
    """Until that recording has new ones."""
    count = len(recorded(path))
    eventually(
        lambda: any(each.profile and each.profile.timeline for new in recorded(path)[count:] for each in new.processes)
    )


def test_the_tui_follows_a_resize_and_while_it_is_suspended_its_samplers_stop_and_the_job_does_not(login):
    tmux = login.terminal
    login.tell_job(DEEP_STACKS)
    login.enter("mltop", *watching(login))
    tmux.wait_for(SAMPLED)
    mltop = login.find("bin/mltop --pid")
    tmux.resize(100, 30)
    tmux.wait_for(r"\A(.*\n){28}╰.{98}╯\n.*q quit")

    tmux.press("C-z")
    eventually(lambda: mltop.status() == psutil.STATUS_STOPPED)
    # Each has reached its own limit, and has ended or waits to hand over its samples.
    eventually(lambda: all("pipe_write" in waits_in(each) for each in login.started("py-spy record")))
    login.assert_job_runs()
    left = {each for each in mltop.children() if each.name() == "py-spy"}
    tmux.resize(120, 35)

    login.enter("fg")
    tmux.wait_for(r"\A(.*\n){33}╰.*╯\n.*q quit")
    eventually(lambda: left.isdisjoint(mltop.children()) and login.started("py-spy record"))
    assert "failed" not in tmux.wait_for(SAMPLED)

    tmux.press("C-z")
    eventually(lambda: mltop.status() == psutil.STATUS_STOPPED)
    login.drop()
    eventually(lambda: not login.started())
    login.assert_job_runs()


def test_the_tui_samples_on_while_the_connection_is_stalled_and_ends_when_it_drops(login):
    login.enter("mltop", *watching(login))
    login.terminal.wait_for(SAMPLED)
    mltop = login.find("bin/mltop --pid")
    login.stall()
    samplers = login.started("py-spy record")
    eventually(lambda: login.started("py-spy record") - samplers)
    eventually(lambda: rests(mltop))
    login.assert_job_runs()

    login.drop()
    eventually(lambda: not login.started())
    login.assert_job_runs()


def test_recording_goes_on_through_a_stall_and_after_a_drop_it_ends_whole_or_under_nohup_goes_on(login, machines):
    plain, lasting = machines.home / "plain", machines.home / "lasting"
    login.enter("nohup", "mltop", "record", "-o", lasting, *watching(login), then=" &")
    login.enter("mltop", "record", "-o", plain, *watching(login))
    login.terminal.wait_for("Recording: ")
    recorders = [login.find(f"bin/mltop record -o {path}") for path in (plain, lasting)]
    login.stall()
    for path, recorder in zip((plain, lasting), recorders, strict=True):
        await_samples(path)
        eventually(lambda recorder=recorder: rests(recorder))

    login.drop()
    eventually(lambda: recorders[0] not in login.started())
    assert (Recording(plain).growing, read(plain)[1]) == (False, [])
    await_samples(lasting)
    eventually(lambda: rests(recorders[1]))
    recorders[1].terminate()
    eventually(lambda: not login.started())
    assert read(lasting)[1] == []
    login.assert_job_runs()


def test_a_wall_clock_that_jumps_either_way_changes_only_the_times(login, machines):
    needs.program("faketime")
    path, offset = machines.home / "jumping", machines.home / "offset"

    def jump(seconds):
        (draft := offset.with_suffix(".draft")).write_text(f"{seconds:+}\n")
        draft.replace(offset)

    def is_off_by(seconds):
        shown = time.strftime(r"\A.*LIVE .* %H:\d\d:\d\d", time.localtime(time.time() + seconds))
        off_s = recorded(path)[-1].time.timestamp() - time.time()
        return re.match(shown, login.terminal.screen()) and abs(off_s - seconds) < JUMP_S / 2

    jump(0)
    login.enter("export", *FAKED_WALL_CLOCK, f"FAKETIME_TIMESTAMP_FILE={offset}")
    login.enter("mltop", "record", "-o", path, *watching(login), then=" &")
    login.enter("mltop", *watching(login))
    login.terminal.wait_for(SAMPLED)
    both = login.find("bin/mltop record"), login.find("bin/mltop --pid")
    await_samples(path)
    for seconds in (JUMP_S, -JUMP_S):
        jump(seconds)
        eventually(functools.partial(is_off_by, seconds))
        await_samples(path)
        for each in both:
            eventually(lambda each=each: rests(each))
    login.drop()
    eventually(lambda: not login.started())
    login.assert_job_runs()

    snapshots, losses = read(path)
    steps_s = [(after.time - before.time).total_seconds() for before, after in itertools.pairwise(snapshots)]
    assert ([jumps for step_s in steps_s if (jumps := round(step_s / JUMP_S))], losses) == ([1, -2], [])
    assert len({each.key for snapshot in snapshots for each in snapshot.processes}) == 1
    assert 0 < json.loads(run("why", path, "--json").stdout)["run"]["wall_s"] < JUMP_S / 2
