"""A host with many jobs, none of which is sampled."""

import pytest

from mltop.diagnosis.engine import Diagnosis
from mltop.model.process import GpuUse
from tests.diagnosis.simulated import BUSY, GIB, IDLE
from tests.outputs import made


def watch(count, idle_pid, idle_state=None):
    """Return the ticks in which that process is reported as idle, and the kinds that each tick leaves unchecked."""
    diagnosis, reported, unchecked = Diagnosis(), [], []
    for tick in range(40):
        processes, gpus = [], []
        for index, pid in enumerate(range(100, 100 + count)):
            idle = pid == idle_pid and tick >= 10
            use = GpuUse(index=index, memory_bytes=GIB)
            processes.append(
                made.process(pid, cpu_pct=0 if idle else 100, state=idle_state if idle else None, gpus=(use,))
            )
            gpus.append(made.gpu(index, uuid=f"GPU-{index}", pids=(pid,), **(IDLE if idle else BUSY)))
        judged = diagnosis.attach(made.snapshot(gpus=tuple(gpus), processes=tuple(processes), interval_s=1))
        reported += [tick for each in judged.findings if (each.kind, each.pids) == ("idle_allocation", (idle_pid,))]
        unchecked.append([each for each in judged.unchecked if each.kind != "idle_allocation"])
    return reported, unchecked


@pytest.mark.slow
def test_a_job_among_many_is_reported_at_most_four_ticks_later_and_then_without_a_break():
    alone, _ = watch(1, 100)
    delays = set()
    for pid in range(100, 105):
        reported, unchecked = watch(40, pid)
        assert reported == list(range(reported[0], 40))
        assert all(each == unchecked[10] for each in unchecked[10:])
        delays.add(reported[0] - alone[0])
    assert delays == {0, 1, 2, 3, 4}


@pytest.mark.slow
def test_a_sleeping_job_among_many_is_reported_at_most_nine_ticks_later():
    alone, _ = watch(1, 100, "sleeping")
    reports = [watch(10, pid, "sleeping")[0] for pid in range(100, 110)]
    assert all(each == list(range(each[0], 40)) for each in reports)
    assert {each[0] - alone[0] for each in reports} == set(range(10))


def test_a_gpu_that_differs_is_reported_for_a_job_among_many():
    limits = {0: 700, 1: 700, 2: 500}
    gpus = tuple(made.gpu(index, uuid=f"GPU-{index}", power_limit_w=watts) for index, watts in limits.items())
    job = made.process(100, cpu_pct=100, gpus=tuple(GpuUse(index=index) for index in limits))
    processes = (job, *(made.process(pid, cpu_pct=100) for pid in range(101, 150)))
    diagnosis = Diagnosis()
    judged = [diagnosis.attach(made.snapshot(gpus=gpus, processes=processes, interval_s=1)) for _ in range(20)]
    assert all([finding.kind for finding in each.findings] == ["gpu_differs"] for each in judged[5:])


def test_a_stopped_job_among_many_is_reported_without_a_break():
    diagnosis, reported = Diagnosis(), []
    for tick in range(30):
        states = {pid: "stopped" if pid == 103 and tick >= 10 else None for pid in range(100, 150)}
        processes = tuple(made.process(pid, cpu_pct=100, state=state) for pid, state in states.items())
        judged = diagnosis.attach(made.snapshot(processes=processes, interval_s=1))
        reported += [tick for each in judged.findings if (each.kind, each.pids) == ("stalled", (103,))]
    assert reported == list(range(18, 30))
