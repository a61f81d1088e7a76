"""Stragglers by their arrivals. Simulated entries go through the real analysis and diagnosis."""

import itertools
import random

import msgspec
import pytest

from mltop.diagnosis.engine import Diagnosis
from mltop.model.flight_recorder import Entry, RecordedGroup, RecordedOp, RecorderReading
from tests.diagnosis import simulated as sim
from tests.diagnosis.cluster import simulated as cluster
from tests.diagnosis.simulated import BUSY, SPINNING, Program, mix, step
from tests.outputs import made

OP = RecordedOp("all_reduce", 1000, 1000, "float32", (), "python")
PAIR, ALL = [("default_pg", (0, 1))], [("default_pg", (0, 1, 2, 3))]
DATA = [("mesh_dp", (0, 2)), ("mesh_dp", (1, 3))]
MESH = [("mesh_tp", (0, 1)), ("mesh_tp", (2, 3)), *DATA]
ALIKE = step(scale=2)  # stacks that show neither the delay nor the waits
LATE, WAITING = step((sim.PYTHON, 0.1)), step((sim.ALL_REDUCE, 0.1))


def blocking(groups, delay_s, repeats=1):
    """Each rank's entries. A step is 0.1 s of work, a delay by rank and step, and the groups' collectives in turn."""
    times = dict.fromkeys({rank for _, ranks in groups for rank in ranks}, 0.0)
    entries, chance = {rank: [] for rank in sorted(times)}, random.Random(1)
    for number in range(110):
        times = {rank: time + chance.uniform(0.097, 0.1) + delay_s(rank, number) for rank, time in times.items()}
        for (name, (_, ranks)), repeat in itertools.product(enumerate(groups), range(repeats)):
            for rank in ranks:
                own = entries[rank]
                own.append(Entry(len(own), str(name), number * repeats + repeat, False, OP, times[rank], False))
            times |= dict.fromkeys(ranks, max(times[rank] for rank in ranks) + 1e-5)
    return list(entries.values())


def recorder(rank, entries, groups, clock_s=0, gap_at=None):
    own = tuple(RecordedGroup(str(name), *each) for name, each in enumerate(groups) if rank in each[1])
    start = made.NOW.timestamp() + clock_s

    def read(time):
        new = [
            each._replace(issued_at=start + each.issued_at, ended_at=each.ended_at and start + each.ended_at)
            for each in entries
            if time - 1 < (each.ended_at or each.issued_at) <= time
        ]
        kept = tuple(new[-1:] if time == gap_at else new)
        return RecorderReading(backend="gloo", read_at=start + time, groups=own, entries=kept, after_gap=time == gap_at)

    return read


def job(groups, entries, loops=None, gpus=None, clocks=None, **options):
    return [
        Program(
            loops[rank] if loops else ALIKE,
            gpus and gpus[rank],
            recorder=recorder(rank, own, groups, clocks[rank] if clocks else 0, **options),
        )
        for rank, own in enumerate(entries)
    ]


def slow(*ranks):
    return lambda rank, _: 0.1 * (rank in ranks)


def figures(finding):
    found = {each.name: each.value for each in finding.evidence}
    return found.get("collectives at which it is last"), found.get("it is late by")


@pytest.mark.parametrize("options", [{}, {"gap_at": 5}])
@pytest.mark.parametrize("repeats", [1, 30])
def test_it_says_how_often_and_how_late_beside_the_line(repeats, options):
    found = sim.sole(*job(PAIR, blocking(PAIR, slow(1), repeats), [WAITING, LATE], **options))
    assert (found.kind, found.ranks, found.site) == ("straggler", (1,), "/job/train.py:18")
    assert figures(found) == (100, pytest.approx(0.1, abs=0.003))
    assert "It arrives last at" in found.summary


@pytest.mark.parametrize(("groups", "late"), [(ALL, (2,)), (ALL, (2, 3)), (MESH, (1,)), (MESH, (2,))])
def test_arrivals_name_the_root_where_stacks_cannot(groups, late):
    found = sim.sole(*job(groups, blocking(groups, slow(*late))))
    assert (found.kind, found.ranks) == ("straggler", late)


@pytest.mark.parametrize(
    "delay_s",
    [
        slow(),
        lambda rank, _: 0.015 * (rank == 1),
        lambda rank, number: 0.1 * (rank == number % 4),
        lambda rank, number: 4 * (rank == 0 and number == 30),
        lambda rank, number: 0.25 * (rank == 0 and number % 20 == 10),
    ],
    ids=["even", "a little slower", "each in turn", "long evaluation", "short checkpoints"],
)
def test_healthy_jobs_draw_nothing(delay_s):
    assert sim.why(*job(ALL, blocking(ALL, delay_s))).findings == ()


@pytest.mark.parametrize(("gpu", "ranks"), [(BUSY, []), (mix(0.82), [(1,)])])
def test_a_late_host_matters_only_if_its_gpu_runs_dry(gpu, ranks):
    found = sim.why(*job(PAIR, blocking(PAIR, slow(1)), gpus=[BUSY, gpu])).findings
    assert [each.ranks for each in found] == ranks


def test_a_host_is_not_late_while_it_is_ahead_of_its_gpu():
    def entries(ahead_s):
        return [Entry(n, "0", n, False, OP, 0.2 * n - ahead_s, False, 0.2 * n + 0.05) for n in range(60)]

    assert sim.why(*job(PAIR, [entries(0.65), entries(0.45)], gpus=[mix(0.82)] * 2)).findings == ()


def test_a_late_host_is_late_though_it_queues_the_rest_of_its_step():
    def entries(early_s):
        return [
            Entry(n, "0", n, False, OP, n // 3 - early_s + n % 3 / 1000, False, n // 3 + 0.15 + n % 3 * 0.35)
            for n in range(36)
        ]

    found = sim.sole(*job(PAIR, [entries(0.14), entries(0)], [WAITING, LATE], [mix(0.6, SPINNING), mix(0.6)]))
    assert figures(found) == (100, pytest.approx(0.14, abs=0.003))


def test_a_slower_gpu_is_not_blamed_on_the_host_that_issues_last():
    gpus = [mix(0.6, SPINNING) | {"sm_clock_mhz": 1000}, mix(0.5, SPINNING)]
    found = sim.sole(*job(PAIR, blocking(PAIR, slow(1)), gpus=gpus))
    assert (found.ranks, figures(found)) == ((0,), (None, None))


def test_across_hosts_whose_clocks_differ():
    def found(delay_s, pings):
        programs = job(MESH, blocking(MESH, delay_s), clocks=[0, 0, 3, 3])
        return [(each.ranks, figures(each)[0]) for each in cluster.findings(programs[:2], programs[2:], clocks=pings)]

    assert found(slow(1), {"n1": 0, "n2": 3}) == [((1,), 100)]
    assert found(slow(), {"n1": 0, "n2": 3}) == []
    assert found(slow(), {"n1": 0}) == []
    assert found(slow(), {"n1": 0, "n2": 0}) == [], "a clock that was set since the last ping"


@pytest.mark.parametrize("pipelines", [[("mesh_pp", (0, 1)), ("mesh_pp", (2, 3))], []], ids=["nccl", "gloo"])
def test_pipeline_stages_are_compared_each_within_itself(pipelines):
    first, last = step((sim.RECEIVE, 0.2)), step((sim.RECEIVE, 0.02), scale=2.8)
    even = sim.why(*job(DATA + pipelines, blocking(DATA, slow(1, 3)), [first, last] * 2))
    assert even.findings == ()
    assert {"straggler", "communication_bound"} & {each.kind for each in even.unchecked} == {"communication_bound"}

    waits = sim.ALL_REDUCE, 0.1
    loops = [[*first, waits], [*last, waits], [*first, (sim.RECEIVE, 0.1)], [*last, (sim.PYTHON, 0.1)]]
    found = sim.sole(*job(DATA + pipelines, blocking(DATA, slow(2, 3)), loops))
    assert (found.kind, found.ranks, found.site, figures(found)[0]) == ("straggler", (3,), "/job/train.py:18", 100)
    assert "The other rank of the same stage waits" in found.summary


def test_a_data_parallel_job_that_also_sends_is_no_pipeline():
    groups = [("mesh_dp", (0, 1))]
    loops = [[*each, (sim.RECEIVE, 0.005)] for each in (WAITING, LATE)]
    assert sim.sole(*job(groups, blocking(groups, slow(1)), loops)).ranks == (1,)


def test_a_group_takes_little_on_the_wire():
    diagnosis = Diagnosis(in_cluster=True)
    sim.why(*job(PAIR, blocking(PAIR, slow(1), 30)), diagnosis=diagnosis)
    (arrivals,) = diagnosis.facts.groups[0].ranks[0].arrivals
    assert len(msgspec.json.encode(arrivals)) < 170
