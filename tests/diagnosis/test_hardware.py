from datetime import timedelta

import pytest

from mltop.diagnosis.engine import Diagnosis
from mltop.model.gpu import Xid
from mltop.model.link import LinkTrouble
from mltop.model.process import GpuUse, TcpPeer
from mltop.model.snapshot import Source
from tests.diagnosis import simulated as sim
from tests.diagnosis.simulated import (
    BUSY,
    GIB,
    SPINNING,
    Program,
    alarms,
    between,
    only,
    sole,
    step,
    was_assessed,
)
from tests.outputs import made
from tests.outputs.made import NOW

MIB = 2**20


def test_only_new_ecc_errors_are_an_alarm():
    assert alarms(Program(step(), BUSY | {"ecc_uncorrected_errors": 2})) == []
    growing = between(0, 5, BUSY | {"ecc_uncorrected_errors": 2}, BUSY | {"ecc_uncorrected_errors": 3})
    found = sole(Program(step(), BUSY), Program(step(), growing))
    assert (found.kind, found.severity, found.ranks, found.gpus) == ("gpu_fault", "critical", (1,), (1,))


def test_a_fatal_xid_explains_the_stall_that_follows():
    xid = Xid(code=79, time=NOW + timedelta(seconds=1), severity="critical", meaning="It fell off the bus.")
    found = sole(Program(only(sim.ITEM), SPINNING), Program(only(sim.ITEM), SPINNING | {"xids": (xid,)}))
    assert (found.kind, found.ranks, found.since) == ("gpu_fault", (1,), xid.time)
    assert "stuck" in found.symptoms[0]


def test_a_gpu_that_was_lost_before_mltop_started_names_the_rank_without_one():
    last = sim.why(Program(step(), BUSY), Program(step()))
    lost = sim.made.gpu(1, state="lost")
    judged = sim.Diagnosis().attach(sim.replace(last, gpus=(*last.gpus, lost)))
    assert [(each.kind, each.ranks) for each in judged.findings] == [("gpu_fault", (1,))]


def test_a_hung_driver_does_not_make_a_gpu_job_look_like_a_cpu_job():
    last = sim.why(Program(step((sim.DATA, 0.1))), sources=(Source(name="nvml", state="stalled", detail="Hung."),))
    assert (last.findings, was_assessed(last)) == ((), False)


@pytest.mark.parametrize(("mapped", "kinds"), [(False, ["input_bound"]), (True, [])])
def test_beside_a_hung_driver_a_job_without_gpu_devices_is_a_cpu_job(mapped, kinds):
    diagnosis, hung = sim.Diagnosis(stream=False), (Source(name="nvml", state="stalled", detail="Hung."),)
    for snapshot in sim.play(Program(step((sim.DATA, 0.1)))):
        processes = tuple(sim.replace(each, gpu_mapped=mapped) for each in snapshot.processes)
        last = diagnosis.attach(sim.replace(snapshot, processes=processes, sources=hung))
    assert [each.kind for each in last.findings] == kinds


def test_in_a_container_the_gpus_of_unseen_pids_are_taken_into_account():
    diagnosis, unseen = sim.Diagnosis(stream=False), sim.made.gpu(0, pids=(), unresolved_pids=(7,), **BUSY)
    judged = [diagnosis.attach(sim.replace(each, gpus=(unseen,))) for each in sim.play(Program(step((sim.DATA, 0.1))))]
    assert judged[-1].findings == ()


@pytest.mark.parametrize(
    ("trouble", "kind"), [("down", "link_down"), ("signal", "link_errors"), ("slow", "link_degraded")]
)
def test_a_links_trouble_is_a_finding_unless_it_is_only_worth_knowing(trouble, kind):
    def port(severity):
        return sim.port(troubles=(LinkTrouble(kind=trouble, severity=severity, summary="It ails. Mend it."),))

    found = sole(Program(step()), links=(port("warning"),))
    assert (found.kind, found.links, found.summary, found.advice) == (kind, ("mlx5_0:1",), "mlx5_0:1 ails.", "Mend it.")
    assert sim.why(Program(step()), links=(port("info"),)).findings == ()


@pytest.mark.parametrize(
    ("sent", "received", "ports", "kinds"),
    [
        (50e6, 50e6, (sim.port(0),), ["tcp_fallback"]),
        (1e5, 90e6, (sim.port(0),), []),
        (50e6, 50e6, (sim.port(9e9),), []),
        (50e6, 50e6, (sim.port(None),), []),
        (50e6, 50e6, (), []),
    ],
    ids=["fallback", "streamed dataset", "rdma in use", "rdma unknown", "no rdma"],
)
def test_tcp_fallback_needs_two_way_traffic_beside_ports_known_to_be_idle(sent, received, ports, kinds):
    peer = TcpPeer(address="192.0.2.8", local=False, connections=2, tx_bytes_per_s=sent, rx_bytes_per_s=received)
    assert [each.kind for each in alarms(Program(step(), tcp_peers=(peer,)), world_size=2, links=ports)] == kinds


def test_orphaned_workers_that_hold_a_dead_trainers_memory_are_named():
    gpu = sim.made.gpu(0, pids=(), unresolved_pids=(7,), memory_unattributed_bytes=60 * GIB, **sim.IDLE)
    orphaned = sim.made.snapshot(gpus=(gpu,), processes=(sim.made.process(8, ppid=1, role="loader"),))
    diagnosis = sim.Diagnosis()
    (found,) = [diagnosis.attach(orphaned) for _ in range(10)][-1].findings
    assert (found.kind, found.severity, found.pids) == ("idle_allocation", "warning", (8,))
    assert "kill 8" in found.advice


def test_a_hot_gpu_of_a_lone_process_with_several_is_reported_once():
    hot = {"temperature_c": 90, "throttle": ("hw_thermal",)}
    gpus = tuple(
        made.gpu(index, uuid=f"GPU-{index}", pids=(100,), **BUSY | (hot if index == 2 else {"temperature_c": 60}))
        for index in range(4)
    )
    process = made.process(100, gpus=tuple(GpuUse(index=index) for index in range(4)))
    judged = Diagnosis(stream=False).attach(made.snapshot(gpus=gpus, processes=(process,)))
    assert [(each.kind, each.gpus) for each in judged.findings] == [("gpu_throttled", (2,))]
