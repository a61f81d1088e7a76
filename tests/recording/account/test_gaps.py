"""Time that nobody saw is stated, and no figure stands for it."""

import csv
import functools
import io
import json

import pytest
from msgspec.structs import replace

from mltop.analysis.profile.profiles import Profiles
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.cli.recordings import read_account
from mltop.model.codec import encode
from mltop.model.readings import Span, StackReading, StackWindow, ThreadTrace
from mltop.outputs.export.metrics_csv import write_csv
from mltop.outputs.export.trace import write_chrome
from mltop.outputs.html.report import render_report
from mltop.recording.account.comparison import compare
from mltop.recording.reader import Recording
from tests.diagnosis import simulated as sim
from tests.diagnosis.simulated import BUSY, Program, between, only, step
from tests.made_rounds import account
from tests.recording.account.test_words import why_text
from tests.recordings import record


@functools.cache
def watched(gpu=False):
    """45 s of a job that saves from the 15th to the 35th."""
    job = Program(between(15, 35, only(sim.SAVE), step(scale=2)), BUSY if gpu else None, write_bytes_per_s=1e8)
    return tuple(sim.play(job, seconds=45, steady=True, timeline=True, rate_hz=50))


def paused(snapshots, **fields):
    """Without the snapshots of the 13th to the 37th second."""
    return [*snapshots[:13], replace(snapshots[38], **{"interval_s": 26, "unseen_s": 25} | fields), *snapshots[39:]]


def test_a_pause_is_unknown_time_in_the_account_and_in_each_export(tmp_path):
    recording = Recording(record(tmp_path / "run", paused(watched(gpu=True))))
    whole = read_account(recording, None, None)
    (job,) = (run := whole.result(tuple(recording.losses))).jobs
    assert (run.wall_s, run.unseen_s, job.wall_s, job.unseen_s) == (45, 25, 45, 25)
    assert (job.budget["unknown"], job.budget["productive"]) == pytest.approx((55.6, 44), abs=1)
    assert (job.gpu_hours, job.energy_wh) == pytest.approx((45 / 3600, 20 * 640 / 3600), rel=0.01)
    assert "did not see 25s of 45s" in why_text(run)
    assert "did not see 25s of 45s" in render_report(whole)
    assert "Nothing was recorded for 25s" in render_report(whole, recording.losses)

    rounds, table, trace = [each for _, each in recording.rounds()], io.BytesIO(), io.BytesIO()
    write_csv(rounds, table.write)
    assert {row["unseen_s"] for row in csv.DictReader(io.StringIO(table.getvalue().decode()))} == {"0.0", "25.0"}
    write_chrome(rounds, trace.write)
    events = json.loads(trace.getvalue())["traceEvents"]
    (gap,) = (each for each in events if each.get("cat") == "gap")
    assert gap["dur"] == 25e6
    assert not [each for each in events if each["ph"] == "C" and 0 <= each["ts"] - gap["ts"] < gap["dur"]]


def test_a_gap_is_found_in_lines_that_do_not_state_it_and_where_snapshots_are_lost(tmp_path):
    lines = (encode(each).replace(b'"unseen_s":0.0,', b"") + b"\n" for each in paused(watched(), unseen_s=0.0))
    (tmp_path / "earlier").write_bytes(b"".join(lines))
    lines = [encode(each)[: 50 if 13 <= second < 38 else None] + b"\n" for second, each in enumerate(watched())]
    (tmp_path / "lost").write_bytes(b"".join(lines))
    for name in ("earlier", "lost"):
        (job,) = read_account(Recording(tmp_path / name), None, None).result().jobs
        assert (job.unseen_s, job.budget["unknown"]) == (25, 55.6)


def test_a_step_of_the_clock_is_no_gap(tmp_path):
    recording = Recording(record(tmp_path / "run", paused(watched(), interval_s=1, unseen_s=0)))
    run = read_account(recording, None, None).result()
    assert (run.wall_s, run.unseen_s) == (20, 0)


def test_a_long_interval_is_no_gap(tmp_path):
    slow = (replace(each, interval_s=10) for each in watched()[::10])
    (tmp_path / "slow").write_bytes(b"".join(encode(each).replace(b'"unseen_s":0.0,', b"") + b"\n" for each in slow))
    assert read_account(Recording(tmp_path / "slow"), None, None).result().unseen_s == 0


def test_what_may_lie_in_a_gap_has_not_gone():
    before, after = account([*zip(watched())]), account([*zip(paused(watched()))])
    found = compare(before.result(), after.result(), (before.jobs[0], after.jobs[0]))
    assert (found.cause, found.significant) == (None, False)
    assert [each.change_pct for each in found.changes if each.name == "checkpoint"] == [None]
    assert "In B, mltop did not see 25s of 45s" in found.summary


def test_a_finding_does_not_last_through_a_gap():
    snapshots = list(sim.play(Program(step((sim.DATA, 0.2))), seconds=45, steady=True, rate_hz=30))
    findings = account([*zip(paused(snapshots))]).result().findings
    assert [(each.since, each.until) for each in findings][::-1] == [
        (snapshots[37].time, snapshots[45].time),
        (snapshots[0].time, snapshots[12].time),
    ]


class Sampled:
    def __init__(self):
        self.profiles, self._process = Profiles(load_ruleset()), sim.made.process(1)

    def add(self, start, end, stack=sim.LOCK):
        thread = ThreadTrace(id=0, name="MainThread", main=True, spans=(Span(start, end, stack),))
        window = StackWindow(process=self._process.key, start=start, end=end, samples=50, errors=0, threads=(thread,))
        self.profiles.add(StackReading((window,), {self._process.key: None}))
        return self.profiles.attach(sim.made.snapshot(processes=(self._process,)), {}, end).processes[0]


@pytest.mark.parametrize("last_window", [(2, 6), (2, 26)], ids=["the sampler ran on", "it was frozen too"])
@pytest.mark.parametrize("attached", [True, False])
def test_a_live_profile_begins_anew_after_a_gap(last_window, attached):
    sampled = Sampled()
    if attached:
        sampled.add(0, 2)
    sampled.profiles.resume(27, 24)
    assert sampled.add(*last_window).profile_state == "pending"
    after = sampled.add(26.5, 28.5)
    assert (after.profile_state, after.profile.window_s, after.profile.unchanged_s) == ("ok", 2, 2)


def test_a_stack_has_not_stood_for_the_time_in_which_it_was_not_followed():
    sampled = Sampled()
    sampled.add(0, 1)
    assert sampled.add(5, 6).profile.unchanged_s == 6  # samplers take turns
    sampled.profiles.add(StackReading((), {}))
    assert sampled.add(17, 18).profile.unchanged_s == 1
