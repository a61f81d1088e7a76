import subprocess

import pytest

from tests.standin.driver import GIB, UNKNOWN, Fault, Gpu, Proc, Sample

pytestmark = pytest.mark.slow


def shares(reading):
    return {client.pid: client.sm_util_pct for client in reading.clients}


def two_processes(*samples, util=90, **changes):
    return Gpu(util=util, processes=[Proc(100), Proc(200)], samples=list(samples), ignore_since=True, **changes)


def test_a_process_in_several_lists_appears_once_with_its_memory_not_added(start):
    [reading] = start(Gpu(processes=[Proc(100, memory=2 * GIB, kind="C+G")])).read()
    assert [(c.pid, c.kinds, c.memory_bytes) for c in reading.clients] == [(100, ("compute", "graphics"), 2 * GIB)]


def test_unavailable_process_memory_is_unknown(start):
    [reading] = start(Gpu(memory_used=GIB, processes=[Proc(100, memory=None, sm_util=40)])).read()
    assert [(client.memory_bytes, client.sm_util_pct) for client in reading.clients] == [(None, 40)]


def test_no_list_differs_from_an_empty_one(start):
    failing = Gpu(faults={"nvmlDeviceGetComputeRunning*": Fault(UNKNOWN)})
    assert [reading.clients for reading in start(Gpu(), Gpu(processes=None), failing).read()] == [(), None, None]


def test_hundreds_of_processes_are_all_listed(start):
    [reading] = start(Gpu(processes=[Proc(pid, memory=pid, sm_util=1) for pid in range(1, 301)])).read()
    assert shares(reading) == dict.fromkeys(range(1, 301), 1)


def test_a_graphics_process_that_ends_goes_at_once(start):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as program:
        node = start(Gpu(processes=[Proc(program.pid, kind="G")]))
        assert [client.pid for client in node.one_shot()[0].clients] == [program.pid]
    node.driver.gpus[0].processes = []
    node.driver.save()
    assert node.read()[0].clients == ()


CASES = {
    "a silent process beside a busy one is idle": (two_processes(Sample(100, 80)), (80, 0)),
    "all are idle on an idle device": (two_processes(util=0), (0, 0)),
    "a busy device without samples is unexplained": (two_processes(), (None, None)),
    "the call is unsupported": (two_processes(util=0, process_utilization=False), (None, None)),
    "the call fails": (two_processes(util=0, faults={"*ProcessUtilization": Fault(UNKNOWN)}), (None, None)),
    "of repeated samples the newest counts": (
        two_processes(Sample(100, 10, age_s=0.08), Sample(100, 70, age_s=0.01), Sample(100, 20, age_s=0.05)),
        (70, 0),
    ),
    "a stale sample does not count": (two_processes(Sample(100, 80), Sample(200, 99, age_s=60)), (80, 0)),
    "stale samples do not explain a busy device": (two_processes(Sample(100, 99, age_s=60)), (None, None)),
    "a sample from before the clock was set back does not count": (
        two_processes(Sample(100, 99, age_s=-3600), Sample(100, 30)),
        (30, 0),
    ),
    "a value above 100 is unknown": (two_processes(Sample(100, 80), Sample(200, 250)), (80, None)),
    "a value above 100 gives way to a valid one": (
        two_processes(Sample(100, 2**32 - 1), Sample(100, 60, age_s=0.2)),
        (60, 0),
    ),
    "PID 0 is padding": (two_processes(*[Sample(0, 55)] * 98, Sample(100, 80)), (80, 0)),
    "a sample of another namespace may be anyone's": (two_processes(Sample(100, 30), Sample(77777, 60)), (30, None)),
}


def test_only_sound_samples_count_and_unknown_is_not_zero(start):
    readings = start(*(gpu for gpu, _ in CASES.values())).one_shot()
    seen = {case: tuple(shares(reading).values()) for case, reading in zip(CASES, readings, strict=True)}
    assert seen == {case: expected for case, (_, expected) in CASES.items()}


def test_a_busy_process_holds_its_figure_when_no_sample_falls_between_two_reads(start):
    node = start(Gpu(util=90, processes=[Proc(100), Proc(200, sm_util=5)], samples=[Sample(100, 85, age_s=0.95)]))
    assert [shares(node.read()[0]) for _ in range(5)] == [{100: 85, 200: 5}] * 5


def test_the_last_samples_of_a_process_that_ended_leave_the_others_known(start):
    node = start(two_processes(Sample(100, 80), util=0))
    node.read()
    del node.driver.gpus[0].processes[0]
    node.driver.save()
    assert shares(node.read()[0]) == {200: 0}


def test_a_silent_mps_client_on_a_busy_device_is_unknown(start):
    [reading] = start(Gpu(util=90, processes=[Proc(100, sm_util=90), Proc(200, kind="M")])).read()
    assert shares(reading) == {100: 90, 200: None}


def test_a_long_gap_gives_the_mean_over_it(start):
    def series(*points):
        return two_processes(*(Sample(100, pct, age_s=age_s) for age_s, pct in points), util=0)

    node = start(
        series((0.1, 100), (0.6, 80), (1.1, 20), (1.6, 40), (2.1, 60), (600, 1)),
        series((2.0, 100), (2.25, 100)),
        series((2.0, 100), (2.0, 100)),
    )
    varying, stopped, long_quiet = (shares(reading)[100] for reading in node.one_shot(2.5))
    assert varying == 60
    assert stopped == pytest.approx(20, abs=5)
    assert long_quiet == 0
