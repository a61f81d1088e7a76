"""A host with many jobs, none of which is sampled."""

from msgspec.structs import replace

from mltop.diagnosis.diagnosis import Diagnosis
from mltop.model.process import GpuUse
from tests.diagnosis.simulated import BUSY, GIB
from tests.outputs import made


def watch(count, stopped_pid):
    """The ticks in which that one is reported, and the kinds that each tick leaves unchecked."""
    diagnosis, reported, unchecked = Diagnosis(), [], []
    for tick in range(30):
        use = GpuUse(index=0, memory_bytes=GIB, sm_util_pct=90)
        processes = [
            made.process(pid, cpu_pct=100, gpus=(use,), state="stopped" if pid == stopped_pid and tick >= 10 else None)
            for pid in range(100, 100 + count)
        ]
        snapshot = made.snapshot(gpus=(made.gpu(0, **BUSY),), processes=tuple(processes))
        judged = diagnosis.attach(replace(snapshot, interval_s=1))
        reported += [tick for each in judged.findings if each.pids == (stopped_pid,)]
        unchecked.append(judged.unchecked)
    return reported, unchecked


def test_a_job_among_many_is_reported_at_most_four_ticks_later_and_then_without_a_break():
    alone, _ = watch(1, 100)
    delays = set()
    for pid in range(100, 105):
        reported, unchecked = watch(50, pid)
        assert reported == list(range(reported[0], 30))
        assert len(set(unchecked[10:])) == 1
        delays.add(reported[0] - alone[0])
    assert delays == {0, 1, 2, 3, 4}
