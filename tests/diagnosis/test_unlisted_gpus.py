"""Jobs that CUDA's threads show to be on a GPU, while the driver lists nothing of them. The figures are simulated."""

import pytest

from mltop.model.process import OsThread
from tests.diagnosis import simulated as sim
from tests.diagnosis.simulated import BUSY, IDLE, SPINNING, Program, mix, only, step, was_assessed

WAITING = step((sim.ITEM, 0.7), scale=0.1)
LOADING = step((sim.DATA, 0.55), (sim.ITEM, 0.15), scale=0.1)
IN_HOOK = (*sim.BACKWARD, sim.line(50, "lock.acquire()", function="hook")[1])
HOOKING = step((IN_HOOK, 0.65), (sim.ITEM, 0.05), scale=0.1)
VIEWS = {"no driver": None, "foreign PIDs": {"unresolved_pids": (7,)}, "empty list": {}}
every_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


def rank(loop, figures, view, **fields):
    gpu = None if view is None else figures | {"pids": ()} | view
    return Program(loop, gpu, listed=False, gpu_context_count=1, **fields)


def named(findings):
    return [(each.kind, each.severity, each.ranks) for each in findings]


@every_view
def test_a_healthy_job_gets_no_finding(view):
    assert sim.why(*[rank(WAITING, BUSY, view)] * 2).findings == ()


@every_view
@pytest.mark.parametrize("count", [2, 8])
def test_a_straggler_is_named_but_no_gpu(view, count):
    found = sim.sole(*[rank(WAITING, mix(0.2, SPINNING), view)] * (count - 1), rank(LOADING, mix(0.2), view))
    assert (found.kind, found.severity, found.ranks, found.gpus) == ("straggler", "warning", (count - 1,), ())


def test_loading_that_the_busy_gpus_hide_makes_no_straggler():
    assert sim.why(rank(WAITING, BUSY, {}), rank(LOADING, BUSY, {})).findings == ()


@every_view
def test_a_slow_hook_on_one_rank_makes_it_the_straggler(view):
    found = sim.sole(rank(WAITING, mix(0.2, SPINNING), view), rank(HOOKING, mix(0.2), view, cpu_pct=10))
    assert (found.kind, found.ranks, found.site) == ("straggler", (1,), "/job/train.py:50")


@every_view
def test_a_rank_that_spins_after_its_peer_died_is_not_at_work(view):
    assert named(sim.why(rank(only(sim.ITEM), SPINNING, view), missing=(1,)).findings) == [
        ("rank_lost", "critical", (1,))
    ]


@every_view
@pytest.mark.parametrize("stuck", [sim.LOCK, sim.DATA, IN_HOOK])
def test_the_rank_that_sleeps_while_its_peer_spins_is_the_stuck_one(view, stuck):
    last = sim.why(rank(only(sim.ITEM), SPINNING, view), rank(only(stuck), IDLE, view, cpu_pct=0))
    assert named(last.findings) == [("stalled", "warning", (1,))]


def test_without_figures_a_long_wait_becomes_an_alarm_only_with_time():
    hung = [rank(only(sim.ITEM), None, None)] * 2
    assert named(sim.why(*hung).findings) == [("stalled", "info", (0, 1))]
    assert named(sim.why(*hung, seconds=70, steady=True).findings) == [("stalled", "warning", (0, 1))]


@pytest.mark.slow
@pytest.mark.parametrize("rate_hz", [2, 100])
def test_a_healthy_loop_that_is_nearly_always_in_one_wait_draws_no_alarm(rate_hz):
    job = rank(step((sim.ITEM, 0.499), scale=0.01), None, None)
    seen = sim.play(job, seconds=300, steady=True, rate_hz=rate_hz)
    assert {each.severity for snapshot in seen for each in snapshot.findings} <= {"info"}


def test_without_a_driver_there_is_no_all_clear():
    last = sim.why(rank(WAITING, None, None))
    assert {"gpu_fault", "stalled", "host_bound"} <= {each.kind for each in last.unchecked}
    assert not was_assessed(last)


def test_gpus_that_outnumber_the_contexts_here_are_not_taken_for_the_jobs():
    stranger = Program(None, BUSY | {"pids": ()}, listed=False, role="launcher")
    last = sim.why(rank(only(sim.ITEM), SPINNING, {}), stranger, world_size=1)
    assert (named(last.findings), was_assessed(last)) == ([("stalled", "info", ())], False)


@pytest.mark.parametrize("where", [sim.FORWARD, sim.PYTHON])
def test_a_rank_that_spins_on_a_spinning_gpu_is_not_blamed_for_its_line(where):
    found = sim.sole(Program(only(where), SPINNING), Program(only(sim.ITEM), SPINNING))
    assert (found.kind, found.ranks) == ("stalled", (0, 1))


def test_a_slow_hook_on_every_rank_is_named_as_what_starves_the_gpu():
    found = sim.sole(*[Program(HOOKING, mix(0.2))] * 2)
    assert (found.kind, found.site, "Python in backward" in found.summary) == ("host_bound", "/job/train.py:50", True)


def test_a_process_that_sleeps_in_a_hook_is_stuck_whatever_its_gpu_does():
    found = sim.sole(rank(only(IN_HOOK), None, None, cpu_pct=0))
    assert (found.kind, found.severity, "what that line waits for" in found.advice) == ("stalled", "warning", True)


def test_of_two_ranks_in_different_collectives_neither_is_blamed():
    found = sim.sole(Program(only(sim.ITEM), SPINNING), Program(only(sim.BARRIER), SPINNING))
    assert (found.ranks, "different collectives" in found.advice) == ((0, 1), True)


def test_a_lone_member_of_an_nccl_group_is_told_to_look_for_its_peer():
    threads = (OsThread(tid=7, name="pt_nccl_watchdg", state="sleeping"),)
    assert "may have exited" in sim.sole(Program(only(sim.ITEM), SPINNING, threads=threads)).advice


def test_a_slower_gpu_is_listed_as_unchecked_where_gpus_cannot_be_told_apart():
    assert "straggler" in {each.kind for each in sim.why(*[rank(WAITING, BUSY, {})] * 2).unchecked}
