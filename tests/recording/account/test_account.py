"""Simulated samples, through the real attribution and diagnosis, and then summed up."""

import pytest
from msgspec.structs import replace

from mltop.analysis.profile.profiles import Profiles
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.model.readings import Span, StackReading, StackWindow, ThreadTrace
from mltop.recording.account.account import Account
from mltop.recording.account.buckets import Buckets
from mltop.recording.account.comparison import compare
from tests.diagnosis import simulated as sim
from tests.diagnosis.simulated import BUSY, IDLE, SPINNING, Program, between, mix, only, step
from tests.recordings import played


def account(*programs, seconds=30, timeline=True, **options):
    first, *rest = sim.play(*programs, seconds=seconds, steady=True, timeline=timeline, **options)
    whole = Account((first,))
    for snapshot in rest:
        whole.add((snapshot,))
    return whole


def budget(*programs, **options):
    return account(*programs, **options).result().jobs[0].budget


def diff(before, after, **options):
    first, second = account(*before, seed=1, **options), account(*after, seed=2, **options)
    return compare(first.result(), second.result(), (first.jobs[0], second.jobs[0]))


@pytest.mark.parametrize("timeline", [True, False])
@pytest.mark.parametrize(
    ("stack", "name"),
    [(sim.DATA, "data"), (sim.SAVE, "checkpoint"), (sim.COMPILE, "compile"), (sim.ALL_REDUCE, "communication")],
)
def test_on_a_cpu_the_budget_follows_the_phases(stack, name, timeline):
    found = budget(Program(step((stack, 0.1))), timeline=timeline)
    assert (found[name], found["productive"]) == pytest.approx((51, 48), abs=5)
    assert sum(found.values()) == pytest.approx(100, abs=0.3)


@pytest.mark.parametrize(("gpu", "lost"), [(BUSY, 1), (mix(0.8), 21), (mix(0.3), 52)])
def test_on_a_gpu_the_hosts_time_is_lost_only_while_the_gpu_is_idle(gpu, lost):
    assert budget(Program(step((sim.DATA, 0.1)), gpu))["data"] == pytest.approx(lost, abs=4)


def test_a_job_loses_what_its_slowest_rank_does_and_nccls_share_is_unknown():
    waiting = Program(step((sim.ITEM, 0.1)), mix(0.5, SPINNING))
    found = budget(waiting, Program(step((sim.DATA, 0.1)), mix(0.5)), waiting, waiting, rate_hz=30)
    assert (found["data"], found["communication"]) == (pytest.approx(50, abs=5), None)


def test_on_a_cpu_the_wait_for_a_slower_rank_is_not_productive():
    waiting, slow = Program(step((sim.BACKWARD, 0.15))), Program(step((sim.FORWARD, 0.15)))
    found = budget(waiting, slow, seconds=15)
    assert (found["communication"], found["productive"]) == pytest.approx((60, 38), abs=6)


def test_on_a_cpu_sleeping_in_backward_is_waiting_for_ranks_elsewhere():
    found = budget(Program(step((sim.BACKWARD, 0.15)), cpu_pct=40), world_size=2, seconds=15)
    assert found["communication"] == pytest.approx(60, abs=6)


def test_gpus_that_spin_for_a_slower_one_are_not_productive():
    loop = step((sim.ITEM, 0.1))
    waiting = Program(loop, mix(0.5, SPINNING))
    found = budget(waiting, Program(loop, BUSY), waiting, seconds=15, rate_hz=30)
    assert found["communication"] == pytest.approx(46, abs=5)  # a little less than half, as NCCL's SMs count as active


def test_a_gpu_that_spins_in_a_barrier_is_not_productive():
    waiting = Program(between(10, 15, only(sim.BARRIER), step()), between(11, 16, SPINNING, BUSY))
    assert budget(waiting, world_size=2, seconds=20, rate_hz=30)["communication"] == pytest.approx(25, abs=2)


def test_a_wait_that_is_found_but_cannot_be_measured_is_not_called_productive():
    waiting = Program(step((sim.ITEM, 0.2)), mix(0.3, SPINNING))
    run = account(waiting, waiting, world_size=4, seconds=15, rate_hz=30).result()
    assert [each.kind for each in run.findings] == ["straggler"]
    assert (run.jobs[0].budget["productive"], run.jobs[0].budget["held_up"]) == (None, pytest.approx(100, abs=2))


def test_a_rank_that_is_seen_only_briefly_does_not_make_the_others_seem_to_wait():
    brief = Program(only(sim.FORWARD), role=between(0, 3, None, "loader"))  # which takes it out of the job
    assert budget(Program(step()), Program(step()), brief, seconds=15, rate_hz=30)["communication"] < 5


@pytest.mark.parametrize("gpu", [None, BUSY])
def test_ranks_that_keep_pace_are_productive(gpu):
    assert budget(*[Program(step(), gpu)] * 4, seconds=15, rate_hz=30)["productive"] > 90


@pytest.mark.parametrize("start", [20, 55])
def test_a_stall_counts_from_its_beginning(start):
    loop, cpu = between(start, start + 30, only(sim.LOCK), step()), between(start + 1, start + 31, 0, 100)
    run = account(Program(loop, cpu_pct=cpu), seconds=100, rate_hz=30).result()
    assert (run.jobs[0].budget["stalled"], run.jobs[0].budget["other"]) == pytest.approx((30, 0), abs=1.5)
    (found,) = run.findings
    assert (found.kind, (found.until - found.since).total_seconds()) == ("stalled", pytest.approx(31, abs=2))


@pytest.mark.slow
@pytest.mark.parametrize("scene", ["stalled", "rank_lost", "gpu_fault", "link_down"])
def test_a_standstill_is_no_productive_time_whatever_its_cause(scene):
    whole = Account((played(scene, count=1)[0],))
    assert next(job for job in whole.result().jobs if len(job.members) > 1).budget["stalled"] == 100


def test_other_threads_have_timelines_that_do_not_count_as_the_jobs_time():
    profiles, process = Profiles(load_ruleset(), timeline=True), sim.made.process(1)
    root = sim.Frame("_bootstrap", "/usr/lib/python3.12/threading.py", 1)
    stacks = [
        ("MainThread", sim.BACKWARD),
        ("fetch", sim.DATA),
        ("fetch", sim.PYTHON),
        ("waiter", (root, *sim.SERVE[1:])),
    ]
    threads = tuple(
        ThreadTrace(id=number, name=name, main=not number, spans=(Span(0, 1, stack),))
        for number, (name, stack) in enumerate(stacks)
    )
    window = StackWindow(process=process.key, start=0, end=1, samples=100, errors=0, threads=threads)
    profiles.add(StackReading((window,), {process.key: None}))
    snapshot = profiles.attach(sim.made.snapshot(processes=(process,)), {}, 1)
    assert [each.thread for each in snapshot.processes[0].profile.timeline] == ["MainThread", "fetch", "fetch 2"]
    assert Account((snapshot,)).result().jobs[0].phases["backward"] == 100


def test_a_step_time_keeps_its_digits_and_must_be_known_for_most_of_the_run():
    snapshot = sim.why(Program(step()))
    process = replace(snapshot.processes[0], profile=replace(snapshot.processes[0].profile, step_s=0.0123))
    whole = Account((replace(snapshot, processes=(process,)),))
    assert whole.result().jobs[0].step_s == 0.0123
    for _ in range(3):
        whole.add((replace(snapshot, processes=(replace(process, profile=replace(process.profile, step_s=None)),)),))
    assert whole.result().jobs[0].step_s is None


def test_without_stacks_the_budget_is_unknown_and_the_cost_is_known():
    run = account(Program(None, BUSY), Program(None, IDLE), seconds=36).result()
    assert {name: pct for name, pct in run.jobs[0].budget.items() if pct is not None} == {"unknown": 100}
    assert (run.gpu_hours, run.energy_wh, run.jobs[0].energy_wh) == (0.02, 7.5, 7.5)
    assert "stalled" in {each.kind for each in run.unchecked}
    assert account(Program(None, {"state": "ok"})).result().energy_wh is None


def test_buckets_stay_few_and_lose_nothing():
    buckets = Buckets(8)
    for number in range(1000):
        buckets.next(number).add_figures({"x": number, "unknown": None}, 1)
    assert (len(buckets.all), buckets.total().mean("x"), buckets.total().mean("unknown")) == (8, 499.5, None)
    assert {each.count for each in buckets.all[:-1]} == {128}


def test_a_mended_loader_is_the_change_in_milliseconds_for_each_step():
    found = diff([Program(step((sim.DATA, 0.2), scale=2))], [Program(step(scale=2))])
    changed = {each.name: each for each in found.changes if each.significant}
    assert (found.cause, set(changed)) == ("data", {"step_time", "data", "DataLoader.__next__"})
    assert (changed["data"].unit, changed["data"].change) == ("ms_per_step", pytest.approx(-200, rel=0.15))


def test_a_pause_that_was_removed_is_named_though_it_came_in_lumps():
    found = diff([Program([*step(scale=2) * 20, (sim.SAVE, 1.2)])], [Program(step(scale=2))])
    assert (found.cause, {each.name for each in found.changes if each.significant}) == (
        "checkpoint",
        {"checkpoint", "torch.save"},
    )


def test_an_idle_end_does_not_make_the_model_look_faster():
    found = diff([Program(step(scale=2))], [Program(between(0, 15, step(scale=2), only(sim.line(90, "stop.wait()"))))])
    assert not {"forward", "backward", "step_time"} & {each.name for each in found.changes if each.significant}


def test_steps_that_come_in_a_burst_are_not_timed_as_one():
    burst = Program(
        [(sim.DATA, 0.2), *step(scale=0.2) * 2], workers=tuple(sim.made.process(pid, role="loader") for pid in (7, 8))
    )
    assert account(burst).result().jobs[0].step_s is None


def test_one_ranks_loader_is_the_change_and_not_its_peers_waits():
    waiting = Program(step((sim.BACKWARD, 0.3), scale=3))
    before = [waiting, waiting, Program(step((sim.DATA, 0.3), scale=3)), waiting]
    assert diff(before, [Program(step(scale=3))] * 4, rate_hz=40).cause == "data"


@pytest.mark.parametrize(("seconds", "rate_hz"), [(5, 100), (10, 100), (30, 100), (60, 5)])
def test_the_same_job_twice_shows_no_change(seconds, rate_hz):
    job = [Program(step((sim.DATA, 0.05), scale=2), mix(0.7))]
    assert diff(job, job, seconds=seconds, rate_hz=rate_hz).summary.startswith("No significant change")


@pytest.mark.parametrize(("after", "swing", "significant"), [(70, 0, True), (77, 0, False), (70, 20, False)])
def test_a_change_must_be_five_percent_and_beyond_the_swings(after, swing, significant):
    def job(level):
        return [Program(None, lambda time: BUSY | {"sm_active_pct": level + swing * (-1) ** (time // 5)})]

    (found,) = (each for each in diff(job(80), job(after)).changes if each.name == "sm_active_pct")
    assert found.significant is significant
