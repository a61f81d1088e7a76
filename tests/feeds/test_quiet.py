"""An unattended watch looks less closely only while its job keeps its pace."""

import asyncio
import contextlib
import sys

import pytest
from msgspec.structs import replace

from mltop.diagnosis.history import MetricHistory
from mltop.feeds.feed import FeedOptions
from mltop.feeds.live import quiet
from mltop.feeds.local import open_local_feed
from tests.diagnosis.simulated import BUSY, IDLE, Program, counter, step, why
from tests.made_rounds import with_finding

JOB = """
import os, time
def train():
    for step in range(10**6):
        loss = 1 / (step + 1)
        time.sleep(0.05)
        if os.path.exists("fail"):
            open("step", "w").write(str(step))
            os._exit(3)
print(flush=True)
train()
"""


@pytest.fixture(scope="module")
def steady():
    """A snapshot of two ranks that are well."""
    snapshot = why(*[Program(step(), progress=counter())] * 2)
    counted = (replace(each, profile=replace(each.profile, step_source="counter")) for each in snapshot.processes)
    return replace(snapshot, processes=tuple(counted))


def with_last_rank(snapshot, change):
    last = [each for each in snapshot.processes if each.rank is not None][-1]
    return replace(snapshot, processes=tuple(change(each) if each is last else each for each in snapshot.processes))


def after(*snapshots):
    mode = quiet.QuietMode()
    for each in snapshots:
        mode.update(each)
    return mode.active


def test_it_takes_half_a_minute_of_steady_steps(steady):
    assert not after(*[steady] * 30)
    assert after(*[steady] * 31)


CHANGES = {
    "stands": lambda each: replace(each, progress=replace(each.progress, unchanged_s=2 * each.profile.step_s + 1)),
    "slows": lambda each: replace(each, profile=replace(each.profile, step_s=1.25 * each.profile.step_s)),
    "has no counter": lambda each: replace(each, progress=None),
    "is not sampled": lambda each: replace(each, profile=None),
    "is replaced": lambda each: replace(each, pid=each.pid + 1000),
}


@pytest.mark.parametrize("change", CHANGES)
def test_one_rank_is_enough_to_end_it_for_half_a_minute(steady, change):
    changed = with_last_rank(steady, CHANGES[change])
    assert not after(*[steady] * 40, changed)
    assert not after(*[steady] * 40, changed, *[steady] * 29)
    assert after(*[steady] * 40, changed, *[steady] * 31)


@pytest.mark.parametrize(("kind", "goes_quiet"), [("input_bound", False), ("link_degraded", True)])
def test_a_finding_ends_it_and_one_from_stacks_keeps_it_off(steady, kind, goes_quiet):
    found = with_finding(steady, kind)
    assert not after(*[steady] * 40, found)
    assert after(*[steady] * 40, *[found] * 40) == goes_quiet


def test_a_gpu_is_averaged_over_time_and_not_over_ticks():
    busy, idle = (why(Program(step(), gpu=each), seconds=1) for each in (BUSY, IDLE))
    history = MetricHistory(10)
    for each in [replace(busy, interval_s=5)] * 5 + [idle] * 5:
        history.add(each)
    (series,) = history.gpus.values()
    assert series.mean(lambda each: each.util_pct, 25) == pytest.approx(0.8 * BUSY["util_pct"])


@pytest.mark.live
def test_an_exit_cuts_a_quiet_interval_short_and_its_last_step_is_known(programs, tmp_path, monkeypatch):
    monkeypatch.setattr(quiet, "SETTLED_S", 1)
    monkeypatch.setattr(quiet, "_OTHER_PACE_FACTOR", 10)  # the machine may be busy
    (tmp_path / "train.py").write_text(JOB)
    job = programs.ready(sys.executable, "train.py", cwd=tmp_path)
    feed = open_local_feed(
        FeedOptions(pids=(job.pid,), interval_s=0.5, quiet_interval_s=3600, quiet_budget_pct=1, list_exited=True)
    )

    async def follow():
        failing = None
        async with contextlib.aclosing(feed.rounds()) as rounds:
            async for (snapshot,) in rounds:
                if feed.ended:
                    return snapshot
                if failing:
                    failing.cancel()
                # Only an interval that is quiet lasts this long.
                failing = asyncio.get_running_loop().call_later(4, (tmp_path / "fail").touch)
        raise AssertionError("the feed ended before the job")

    last = asyncio.run(asyncio.wait_for(follow(), 60))
    (ending,) = last.endings
    assert (ending.exit_code, last.unseen_s) == (3, 0)
    assert int((tmp_path / "step").read_text()) - 40 < ending.step
