"""`memory_growth`, on simulated figures."""

from datetime import timedelta

import pytest

from mltop.model.process import Accumulator
from tests.diagnosis import simulated as sim
from tests.diagnosis.simulated import BUSY, GIB, Program, sole, step
from tests.outputs import made

MIB = 2**20
SUM = Accumulator(kind="tensor", holds_graph=True, site="/job/train.py:15", code="total += loss")
GENERATE = sim.line(11, "model.generate(prompt)", *sim.FORWARD[2:], function="generate")


def rising(mib_per_s):
    return lambda time: round(GIB + mib_per_s * MIB * time)


def leaks(program, **options):
    return [each for each in sim.why(program, **options).findings if each.kind == "memory_growth"]


def test_a_fast_leak_has_its_bytes_a_step_its_last_step_and_its_line_in_ten_seconds():
    progress = sim.counter(total_steps=10**6, eta_s=10**5)
    found = sole(Program(step(), anonymous_bytes=rising(20), progress=progress, accumulator=SUM))
    assert (found.kind, found.severity, found.site, found.code) == ("memory_growth", "warning", SUM.site, SUM.code)
    assert "2.0 MiB a step" in found.summary and ".detach()" in found.advice
    assert "near step 5,200, before it would stop at its last step, 1,000,000" in found.summary  # 8 GiB are left


def test_what_recompiling_keeps_is_no_fast_leak():
    assert sole(Program(step((sim.COMPILE, 0.3)), anonymous_bytes=rising(5))).kind == "recompiling"


def test_a_stream_shows_it_within_a_quarter_of_a_minute():
    assert sole(Program(step(), anonymous_bytes=rising(5)), seconds=13, steady=True).kind == "memory_growth"


@pytest.mark.parametrize(("every_s", "kept", "seconds"), [(1, None, 10), (3, SUM, 10), (5, None, 30)])
def test_a_gpus_allocator_grows_in_blocks(every_s, kept, seconds):
    program = Program(step(), BUSY, gpu_memory=lambda time: 60 * GIB + time // every_s * 20 * MIB, accumulator=kept)
    found = sole(program, seconds=seconds)
    assert (found.kind, found.severity, found.gpus) == ("memory_growth", "warning", (0,))


@pytest.mark.parametrize(
    ("size", "severity"), [(lambda _: 12 * GIB, "warning"), (lambda _: 2 * GIB, "info"), (rising(9), "warning")]
)
def test_workers_that_copy_their_parents_pages_stop_once_they_have_them_all(size, severity):
    def workers(time):
        sizes = {"anonymous_bytes": size(time), "private_bytes": rising(9)(time)}
        return (made.process(200, role="loader", start_time=made.NOW - timedelta(hours=1), **sizes),)

    (found,) = leaks(Program(step(), anonymous_bytes=size(0), workers=workers, accumulator=SUM))
    assert "loader workers" in found.summary and "numpy" in found.advice and found.site is None
    assert found.severity == severity
    assert ("It should stop once they have copied all" in found.summary) == (severity == "info")


@pytest.mark.parametrize(("age_s", "severity"), [(5, "info"), (70, "warning")])
@pytest.mark.parametrize("own_mib_per_s", [0, 12])
def test_new_workers_may_warm_up(age_s, severity, own_mib_per_s):
    started = made.NOW - timedelta(seconds=age_s)

    def workers(time):
        return (made.process(200, role="loader", anonymous_bytes=rising(9)(time), start_time=started),)

    program = Program(step(), anonymous_bytes=rising(own_mib_per_s), workers=workers)
    assert [each.severity for each in leaks(program)] == [severity]


def test_threads_that_grow_with_the_memory_are_the_suspect():
    found = sole(Program(step(), anonymous_bytes=rising(20), thread_count=lambda time: 4 + 3 * time))
    assert "host memory" in found.summary and "Its threads grow too, by 180 a minute" in found.summary


def test_open_files_run_out_at_their_limit():
    found = sole(Program(step(), open_files=lambda time: 10 * time, open_files_limit=1024, progress=sim.counter()))
    assert "open files of PID 100 has grown by 1 a step" in found.summary and "near step 2,000" in found.summary


@pytest.mark.parametrize(
    "fields",
    [
        {"progress": sim.counter(total_steps=1500, eta_s=40)},
        {"accumulator": lambda time: Accumulator(kind="deque", length=100 + 10 * time, capacity=1000)},
        {"allocated_bytes": 2 * GIB},
    ],
    ids=["the job ends first", "a replay buffer", "a buffer from np.zeros"],
)
def test_growth_that_stops_long_before_memory_runs_out_is_no_alarm(fields):
    found = sole(Program(step(), anonymous_bytes=rising(5), **fields))
    assert (found.severity, "It should stop" in found.summary) == ("info", True)


@pytest.mark.parametrize("stack", [GENERATE, sim.EVALUATE])
@pytest.mark.parametrize(("kept", "severity"), [(None, "info"), (SUM, "warning")])
def test_a_kv_cache_or_predictions_are_no_alarm_unless_graphs_are_kept(stack, kept, severity):
    (found,) = leaks(Program(sim.only(stack), anonymous_bytes=rising(2), accumulator=kept))
    assert found.severity == severity


@pytest.mark.parametrize(
    "program",
    [
        Program(sim.only(sim.PYTHON), anonymous_bytes=rising(50), progress=sim.counter()),
        Program(sim.between(0, 7, sim.only(sim.PYTHON), step()), anonymous_bytes=rising(50)),
        Program(sim.only(sim.COMPILE), anonymous_bytes=rising(50)),
        Program(step(), anonymous_bytes=lambda time: round(GIB * (1 - 0.7**time))),
        Program(step(), anonymous_bytes=lambda time: 20 * MIB * (time + 20 * (time % 2) * (time < 5))),
        Program(step(), anonymous_bytes=rising(0.1), accumulator=SUM),
        Program(step(), shared_bytes=rising(50)),
        Program(sim.only(sim.FORWARD), anonymous_bytes=rising(50), progress=sim.counter(step_s=30)),
    ],
    ids=["loading", "loading, then steps", "compiling", "warm-up", "peaks", "a history", "mapped data", "a long step"],
)
def test_what_looks_like_a_fast_leak(program):
    assert leaks(program) == []


@pytest.mark.parametrize(("until_s", "seconds", "count"), [(110, 125, 0), (1000, 240, 1)])
def test_a_slow_start_up_is_no_part_of_a_leak(until_s, seconds, count):
    loop = sim.between(0, 110, sim.only(sim.PYTHON), step())
    program = Program(loop, anonymous_bytes=lambda time: rising(0.5)(min(time, until_s)))
    found = sim.why(program, seconds=seconds, steady=True, rate_hz=10)
    assert sum(each.kind == "memory_growth" for each in found.findings) == count
    assert any(each.kind == "memory_growth" for each in found.unchecked) == (not count)


def test_a_leak_says_when_memory_runs_out():
    leaking = Program(None, BUSY, gpu_memory=lambda time: 60 * GIB + 10 * MIB * time + 2 * GIB * (time % 3 == 1))
    found = sole(leaking, seconds=120)
    left_s = next(each.value for each in found.evidence if each.name == "time until it runs out")
    assert (found.kind, found.severity, found.gpus) == ("memory_growth", "warning", (0,))
    assert left_s == pytest.approx(20 * 1024 / 10 - 120, rel=0.05)


def test_host_memory_runs_out_at_the_cgroups_limit():
    found = sole(Program(None, anonymous_bytes=lambda time: 4 * MIB * time, memory_left_bytes=GIB), seconds=120)
    assert (found.kind, found.severity) == ("memory_growth", "critical")


def test_a_leak_in_each_epoch_shows_over_a_longer_time():
    *_, last = sim.play(Program(None, anonymous_bytes=lambda time: 200 * MIB * (time // 70)), seconds=600, steady=True)
    assert [each.kind for each in last.findings] == ["memory_growth"]


@pytest.mark.parametrize(
    "curve",
    [
        lambda time: min(time, 70),
        lambda time: 100 * (1 - 0.97**time),
        lambda time: 100 * (time > 60),
        lambda time: time % 30,
    ],
    ids=["fills up", "levels off", "one jump", "saw"],
)
def test_memory_that_grows_during_warm_up_is_no_leak(curve):
    last = sim.why(Program(None, anonymous_bytes=lambda time: round(20 * MIB * curve(time))), seconds=120)
    assert (last.findings, "memory_growth" in {each.kind for each in last.unchecked}) == ((), False)


def test_a_sawtooth_is_reported_in_its_first_rise_only():
    played = sim.play(Program(step(), anonymous_bytes=lambda time: 20 * MIB * (time % 25)), seconds=80, steady=True)
    assert not any(each.findings for each in list(played)[35:])
