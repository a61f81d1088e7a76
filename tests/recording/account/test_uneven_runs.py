"""Simulated runs that change their speed, stop, stall between snapshots, or exit."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from mltop.outputs.html.report import render_report
from mltop.recording.account.comparison import compare
from mltop.views.run import ending
from tests import made_rounds
from tests.diagnosis import simulated as sim
from tests.diagnosis.simulated import BUSY, Program, between, only, step
from tests.recording.account.test_account import account, budget, diff
from tests.recording.account.test_words import why_text

FAST, SLOW = step(scale=2), step((sim.DATA, 0.6), scale=2)


def compared(first, second):
    return compare(first.result(), second.result(), (first.jobs[0], second.jobs[0]))


def thinned(snapshots, interval_s):
    """Return the rounds that `-i` would have recorded, each with all the samples since the one before."""
    rounds = []
    for end in range(interval_s, len(snapshots), interval_s):
        last = snapshots[end]
        (process,), frames, timeline = last.processes, [], []
        for each in snapshots[end - interval_s + 1 : end + 1]:
            profile, shift_s = each.processes[0].profile, (each.time - last.time) / timedelta(seconds=1)
            timeline += (
                replace(span, start_s=span.start_s + shift_s, frames=tuple(at + len(frames) for at in span.frames))
                for span in profile.timeline
            )
            frames += profile.frames
        profile = replace(process.profile, frames=tuple(frames), stacks=(), timeline=tuple(timeline))
        rounds.append((replace(last, interval_s=interval_s, processes=(replace(process, profile=profile),)),))
    return rounds


@pytest.fixture(scope="module")
def steady():
    return account(Program(FAST), seconds=48, rate_hz=60, seed=2)


@pytest.mark.parametrize("slow", [(12, 48), (24, 48), (0, 24)])
def test_the_step_time_of_a_run_that_changes_its_speed_is_its_time_over_its_steps(steady, slow):
    uneven, slow_s = account(Program(between(*slow, SLOW, FAST)), seconds=48, rate_hz=60), slow[1] - slow[0]
    true_s, job = 48 / (slow_s / 0.8 + (48 - slow_s) / 0.2), uneven.result().jobs[0]
    assert (job.step_s, job.members[0].step_s) == pytest.approx((true_s, true_s), rel=0.08)
    for found in (compared(steady, uneven), compared(uneven, steady)):
        changes = {each.name: each for each in found.changes if each.kind in ("step", "phase")}
        assert {name for name, each in changes.items() if each.significant} == {"step_time", "data"}
        assert (changes["backward"].before, changes["backward"].after) == pytest.approx((112, 112), rel=0.1)
        assert "the step time went from ~" in found.summary


@pytest.mark.parametrize("state", ["stopped", "tracing-stop"])
@pytest.mark.parametrize("sampled", [True, False])
def test_time_for_which_a_job_is_stopped_is_stalled_before_any_finding_says_so(state, sampled):
    loop = between(6, 99, only(sim.FORWARD), step()) if sampled else None
    run = account(Program(loop, state=between(7, 99, state, "running")), seconds=12, rate_hz=50).result()
    assert (run.findings, run.jobs[0].budget["stalled"]) == ((), pytest.approx(50, abs=1))
    if sampled:
        assert run.jobs[0].phases["forward"] == pytest.approx(30, abs=8)


def test_a_stopped_rank_stalls_the_job_only_if_the_others_stand_too():
    stopped = Program(between(6, 8, only(sim.FORWARD), step()), state=between(7, 9, "stopped", "running"))
    waiting = Program(between(6, 8, only(sim.BACKWARD), step()))
    assert budget(stopped, waiting, seconds=10, rate_hz=50)["stalled"] == pytest.approx(20, abs=2)
    assert budget(stopped, Program(step()), seconds=10, rate_hz=50)["stalled"] < 2


@pytest.mark.parametrize(("start", "end"), [(35, 75), (35, 60), (10, 60)])
def test_a_stall_has_its_own_length_whatever_the_interval(start, end):
    stuck = Program(between(start, end, only(sim.LOCK), step()), cpu_pct=between(start + 1, end + 1, 0, 100))
    snapshots = list(sim.play(stuck, seconds=75, steady=True, timeline=True, rate_hz=20))
    found = made_rounds.account(thinned(snapshots, 25)).result().jobs[0].budget
    assert (found["stalled"], found["other"]) == pytest.approx((100 * (end - start) / 75, 0), abs=1)


def test_a_comparison_without_stacks_gives_no_all_clear(steady):
    found = compared(account(Program(None, rss_bytes=2**30)), account(Program(FAST, rss_bytes=2**30), seconds=10))
    assert found.uncompared == ("step", "phase", "op")
    assert found.summary == (
        "Cannot tell whether the speed changed: step time, phases and ops could not be compared. "
        "Only memory could: no significant change there."
    )
    grown = diff([Program(None, rss_bytes=2**30)], [Program(None, rss_bytes=2**31)], seconds=10)
    assert grown.summary.endswith("could not be compared. Memory changed.")
    assert compared(steady, steady).summary.startswith("No significant change. A step takes")


def test_a_figure_that_only_one_run_has_is_named_as_not_compared(steady):
    found = compared(steady, account(Program(FAST, BUSY), seconds=15, rate_hz=60))
    assert "But memory and GPU activity could not be compared." in found.summary


@pytest.mark.parametrize("timeline", [True, False])
@pytest.mark.parametrize(("end", "said"), [(4.5, "It was last seen in torch.save"), (0, "")])
def test_an_exit_is_placed_where_the_job_last_had_frames(timeline, end, said):
    exiting = Program(between(0, end, only(sim.SAVE), only(())), state=between(0, 6, "running", "exited"))
    whole = account(exiting, seconds=6, rate_hz=20, timeline=timeline)
    assert ending(whole.result().jobs[0]).partition(".")[2].partition("(")[0].strip() == said
    assert "stood" not in render_report(whole)


def test_the_gpu_hours_of_the_run_and_of_the_job_say_what_they_cover():
    said = why_text(account(Program(None, BUSY), Program(None, BUSY, listed=False), seconds=36).result())
    assert "All recorded GPUs, held or not: 0.02 GPU-hours" in said
    assert "0.01 GPU-hours, 6.4 Wh, for the time in which it held its GPUs" in said
