"""What `why`, `diff` and the report say of simulated runs."""

import html
import json
import re

import pytest
from msgspec.structs import replace

from mltop.diagnosis.verdict import judge_round
from mltop.model.finding import Unchecked
from mltop.outputs.html.report import render_report
from mltop.outputs.text.comparison import draw_comparison
from mltop.outputs.text.run import draw_run
from mltop.outputs.text.why import draw_why
from mltop.recording.account.verdict import judge_run
from mltop.views.run import ending
from tests import made_rounds
from tests.diagnosis import simulated as sim
from tests.diagnosis.simulated import Program, between, only, step
from tests.recording.account.test_account import account, diff

RECOMPUTE = (*sim.BACKWARD, sim.torch("utils/checkpoint.py", "_checkpoint_hook.unpack_hook"), *sim.FORWARD[1:])


def text(lines):
    return "\n".join("".join(part for part, _ in line) for line in lines)


def why_text(run, width=110):
    return text(draw_run(run, judge_run(run), width))


@pytest.mark.parametrize("with_problem", [False, True])
def test_a_reason_for_not_checking_is_given_once(with_problem):
    blind = replace(made_rounds.node("n1", 0, 0), unchecked=(Unchecked("stalled", "There are no stacks."),))
    live = (made_rounds.with_finding(blind) if with_problem else blind,)
    for said in (why_text(made_rounds.account([live]).result()), text(draw_why(live, judge_round(live), 110))):
        assert said.count("There are no stacks.") == 1
        assert "stalled: " in said.partition("Not checked")[2]


def test_an_op_is_named_with_its_phase():
    recomputing = Program(step((RECOMPUTE, 0.06), scale=2))
    rows = text(draw_comparison(diff([recomputing], [Program(step(scale=2))]), ("a", "b"), 110)).splitlines()
    linear = {found[1]: "-100%" in row for row in rows if (found := re.match(r"[* ] (\w+): Linear", row))}
    assert linear == {"backward": True, "forward": False}
    live = (sim.why(recomputing),)
    for said in (why_text(account(recomputing).result()), text(draw_why(live, judge_round(live), 110))):
        assert sorted(re.findall(r"(\w+):\s+Linear", said)) == ["backward", "forward"]


@pytest.mark.parametrize("timeline", [True, False])
def test_the_loader_workers_line_that_a_finding_blames_is_in_the_report(timeline):
    whole = account(Program(step((sim.DATA, 0.4)), worker=only(sim.DECODE)), seconds=15, timeline=timeline)
    run, page = whole.result(), render_report(whole)
    (finding,), (op,) = run.findings, run.jobs[0].loader_ops
    assert (op.site, op.code, op.pct) == (finding.site, "image = decode(data)", 100)
    assert finding.site in page.partition("Loader workers")[2].partition("Flame graph")[0]
    rows = json.loads(html.unescape(re.search(r'data-frames="([^"]*)"', page)[1]))
    assert [share for _, _, where, _, share, _ in rows if where == finding.site] == [1]
    assert [share for _, name, _, _, share, _ in rows if name == "data"] == [pytest.approx(0.81, abs=0.04)]


def test_a_findings_figure_is_that_of_its_whole_time():
    starving = Program(between(0, 35, step((sim.DATA, 0.13)), step((sim.DATA, 1.9))))
    run = account(starving, seconds=90, rate_hz=30).result()
    (found,) = run.findings
    assert found.evidence[0].value == pytest.approx(run.jobs[0].budget["data"], abs=5)
    assert f"{found.evidence[0].value:.0f}% of the time" in found.summary
    assert f"figures from {found.figures_at.astimezone():%T}" in why_text(run, 80)


def test_growing_memory_is_given_as_it_was_last():
    snapshots = list(
        sim.play(Program(None, anonymous_bytes=lambda time: 2**22 * (50 + time)), seconds=200, steady=True)
    )
    (found,) = made_rounds.account([*zip(snapshots)]).result().findings
    (last,) = snapshots[-1].findings
    assert (found.kind, found.summary, found.evidence) == ("memory_growth", last.summary, last.evidence)


def test_a_part_of_a_run_has_only_that_part_of_a_finding():
    snapshots = list(sim.play(Program(step((sim.DATA, 0.2))), seconds=30, steady=True, rate_hz=30))
    run = made_rounds.account([*zip(snapshots[21:])]).result()
    assert [(each.since, each.until) for each in run.findings] == [(run.start, run.end)]


@pytest.mark.parametrize(("gpu", "stood"), [(sim.BUSY, False), (sim.SPINNING, True)])
def test_a_job_is_said_to_have_stood_only_if_it_was_stuck(gpu, stood):
    """Its samples show nothing but the wait for the GPU, which in one case is at work."""
    waiting = Program(between(0, 5, step(), only(sim.ITEM)), gpu)
    snapshots = list(sim.play(waiting, seconds=17, steady=True, rate_hz=30))
    (process,) = snapshots[-1].processes
    last = replace(snapshots[-1], findings=(), processes=(replace(process, state="exited", gpus=()),))
    said = ending(made_rounds.account([*zip([*snapshots[:-1], last])]).result().jobs[0])
    assert ("It had been stuck" in said, "It was last seen" in said) == (stood, not stood)


@pytest.mark.parametrize(("loop", "job_count"), [(only(sim.PYTHON), 0), (step(), 1)])
def test_a_process_that_becomes_a_launcher_is_a_job_only_if_it_runs_a_model(loop, job_count):
    parent = Program(loop, role=between(3, 8, "launcher", None))
    assert len(account(parent, seconds=10, rate_hz=30).result().jobs) == job_count


def test_what_is_unchecked_is_not_explained_by_a_launcher_that_outlives_its_ranks():
    run = account(Program(step(), role=between(0, 11, None, "launcher")), seconds=12, rate_hz=30).result()
    assert {"launcher" in each.reason for each in run.unchecked} == {False}
