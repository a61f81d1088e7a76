"""The rank, collective and line of a hang, on simulated flight recorders."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mltop.diagnosis.hangs.ranks import unpack_ranks
from mltop.diagnosis.hangs.report import pack_calls
from mltop.model.link import LinkTrouble
from mltop.model.progress import Progress
from mltop.model.rank_ranges import format_ranks, parse_ranks
from mltop.model.readings import Frame
from tests.diagnosis import simulated as sim
from tests.diagnosis.cluster import simulated as cluster
from tests.diagnosis.collectives import GRADIENTS, LOSS, Call, Job, fsdp_layer, pipeline, random_hang, step_of, tp_layer

DDP = [GRADIENTS, LOSS]
EXTRA, BARRIER = Call("world", "all_reduce", 3, 37), Call("world", "all_reduce_barrier", 1, 60)
FSDP = step_of(*[fsdp_layer()] * 4)
MESH = step_of(*[fsdp_layer(), tp_layer()] * 3)
each_backend = pytest.mark.parametrize("blocking", [False, True], ids=["nccl", "gloo"])


def verdict(found):
    return found.hang.cause, found.ranks, found.site and int(found.site.rpartition(":")[2])


def ranks_of(job, *stacks, gpu=sim.SPINNING, since=0, **fields):
    """Programs that all stand at `.item()`, but for those given as (rank, stack)."""
    stacks = dict(stacks)
    return [
        sim.Program(
            sim.only(stacks.get(rank, sim.ITEM)),
            sim.IDLE if rank in stacks and gpu else gpu,
            cpu_pct=0 if rank in stacks or not gpu else 100,
            **job.fields(rank, since),
            **{name: value(rank) for name, value in fields.items()},
        )
        for rank in range(job.size)
    ]


def test_an_extra_collective_is_named_though_all_stacks_are_alike():
    found = sim.sole(*ranks_of(Job(8, DDP, {1: [EXTRA, *DDP]}), since=2))
    assert found.summary == (
        "Rank 1 called all_reduce (3 elements) at train.py:37, as collective 13 of the default group. "
        "The other 7 ranks called DDP's all_reduce of gradients (21,312 elements) there. Stuck for 8s."
    )
    assert (found.severity, found.ranks, found.pids, found.site) == ("critical", (1,), (101,), "/job/train.py:37")
    odd, others = found.hang.columns
    assert (odd.rank_ranges, others.rank_ranges) == ("1", "0,2-7")
    differing = [column.calls[found.hang.first_difference] for column in (odd, others)]
    assert [(each.number, each.elements, each.pending) for each in differing] == [(13, 3, True), (13, 21312, True)]


@each_backend
@pytest.mark.parametrize(("size", "odd"), [(2, 0), (2, 1), (4, 0), (4, 2)])
@pytest.mark.parametrize(
    ("last", "cause", "line"),
    [
        ([EXTRA, *DDP], "operation", 37),
        ([GRADIENTS], "operation", 50),  # the line that it left out, since DDP's call has none
        ([GRADIENTS, LOSS._replace(elements=2)], "size", 50),
        ([GRADIENTS, LOSS._replace(dtype="float16")], "dtype", 50),
        ([GRADIENTS, LOSS._replace(name="broadcast")], "operation", 50),
        ([BARRIER, None], "operation", 60),
        ([None], "absent", None),
    ],
)
def test_each_kind_of_difference(blocking, size, odd, last, cause, line):
    assert verdict(Job(size, DDP, {odd: last}, blocking=blocking).finding()) == (cause, (odd,), line)


@pytest.mark.parametrize("odd", [0, 1])
def test_a_skipped_layer_is_found_before_the_hang_though_equal_layers_hide_it(odd):
    found = Job(2, FSDP, {odd: step_of(*[fsdp_layer()] * 3)}).finding()
    assert verdict(found) == ("operation", (odd,), 20)
    assert found.hang.number == 6 * len(FSDP) + 4
    assert "all ranks must run the same modules" in found.advice


def test_two_ranks_without_earlier_steps_are_both_named_and_neither_is_blamed():
    found = Job(2, DDP, {1: [EXTRA, *DDP]}, steps=0).finding()
    assert found.ranks == (0, 1)
    assert "Nothing on record tells which is the usual one" in found.summary


def test_in_the_first_step_like_groups_tell_which_of_two_is_odd():
    last = [each._replace(elements=7) if each.group == "tp" else each for each in MESH]
    assert verdict(Job(6, MESH, {3: last}, tp=2, steps=0).finding()) == ("size", (3,), 22)


def test_what_all_ranks_do_for_the_first_time_is_not_held_against_them():
    evaluating = dict.fromkeys((0, 1, 2), (EXTRA, *DDP))
    assert Job(4, DDP, {rank: list(calls) for rank, calls in evaluating.items()}).finding().ranks == (3,)


@each_backend
@pytest.mark.parametrize(("size", "odd"), [(4, 0), (4, 3), (8, 5)])
def test_another_order_across_groups(blocking, size, odd):
    within = Call("tp", "all_reduce", 2, 44)
    job = Job(size, [within, LOSS], {odd: [LOSS, within]}, tp=2, blocking=blocking)
    assert verdict(job.finding()) == ("order", (odd,), 50)


@each_backend
@pytest.mark.parametrize("odd", [0, 5, 7])
def test_only_the_root_is_named_in_a_mesh(blocking, odd):
    found = Job(8, MESH, {odd: [*MESH[:3], None]}, tp=2, blocking=blocking).finding()
    assert verdict(found)[:2] == ("absent", (odd,))
    assert "as a result" in found.summary


@pytest.mark.parametrize("odd", [0, 3, 7])
def test_only_the_root_is_named_in_a_pipeline(odd):
    assert verdict(Job(8, pipeline(4, 2), {odd: [None]}, pp=4).finding())[:2] == ("absent", (odd,))


def test_a_rank_that_skips_one_of_many_equal_calls_is_named_though_its_peers_hang_elsewhere():
    usual = step_of(*[tp_layer()] * 3, end=DDP)
    found = Job(8, usual, {5: usual[1:]}, tp=2).finding()
    assert verdict(found) == ("operation", (5,), 22)
    assert "In earlier steps, all_reduce (512 elements) at train.py:22 came there" in found.summary
    assert [each.rank_ranges for each in found.hang.columns] == ["5", "4"]


def test_random_faults_in_random_layouts():
    cases = list(filter(None, map(random_hang, range(80))))
    assert {kind for kind, _, _ in cases} == {"extra", "skip", "size", "swap", "absent"}
    assert [job.finding().ranks for _, _, job in cases] == [(odd,) for _, odd, _ in cases]


def test_a_send_of_another_size_than_its_receive():
    step = pipeline(2)
    job = Job(2, step, {0: [step(0)[0]._replace(elements=64), *step(0)[1:]]}, pp=2)
    assert verdict(job.finding()) == ("size", (0,), 30)


def test_all_in_the_same_collective_points_at_the_hardware():
    found = sim.sole(*ranks_of(Job(4, DDP, dead_at=8)))
    assert verdict(found) == ("transport", (0, 1, 2, 3), 15)  # where they stand, since DDP's call has no line
    assert found.advice.startswith("The group is all on one host")
    assert "GPU power" in [each.name for each in found.evidence]


def test_a_kernel_that_never_ends_is_traced_to_its_gpu():
    ranks = ranks_of(Job(4, DDP, dead_at=12))
    ranks[2].gpu = sim.BUSY
    found = sim.sole(*ranks)
    assert (found.kind, found.hang.cause, found.ranks, found.gpus) == ("stalled", "transport", (2,), (2,))


def test_a_long_kernel_is_no_hang_where_steps_are_that_long():
    ranks = ranks_of(Job(4, DDP, dead_at=12, gap_s=6))
    ranks[2].gpu = sim.BUSY
    assert "stalled" not in [each.kind for each in sim.alarms(*ranks)]


@pytest.mark.parametrize(("since", "seconds"), [(-60, 4), (0, 8)])
def test_a_hang_that_began_earlier_takes_less_watching(since, seconds):
    ranks = ranks_of(Job(2, DDP, {1: [None]}), (1, sim.LOCK), since=since)
    assert [bool(each.findings) for each in sim.play(*ranks, steady=True)].index(True) == seconds


def test_unseen_ranks_are_never_taken_for_a_fault_of_the_hardware():
    found = Job(4, DDP, {3: [None]}).finding(seen=(0, 1))
    assert found.hang.cause == "unseen"
    assert "Ranks 2-3 cannot be seen" in found.summary


def test_an_absent_rank_is_named_with_the_line_where_it_stands():
    found = sim.sole(*ranks_of(Job(4, DDP, {2: [None]}), (2, sim.LOCK), since=-300))
    assert verdict(found) == ("absent", (2,), 19)
    assert found.summary.startswith("Rank 2 has not called collective 13 of the default group, and stands in acquire")
    assert "Stuck for 5m" in found.summary


def test_a_rank_that_evaluates_alone_is_no_hang():
    ranks = ranks_of(Job(2, DDP, {0: [None]}), since=-300)
    ranks[0].loop, ranks[0].gpu = [(sim.EVALUATE, 0.1), (sim.DATA, 0.01)], sim.BUSY
    assert sim.alarms(*ranks) == []


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        (None, "left_loop"),
        (Progress(epoch=2, in_loop=False, source="loop"), "left_loop"),
        (Progress(epoch=1, in_loop=False, source="loop"), "operation"),  # the others have ended that pass too
        (Progress(step=6, source="loop"), "left_loop"),
        (Progress(step=6, in_loop=False, source="loop"), "operation"),  # they may have
        (Progress(epoch=2, in_loop=True, source="loop"), "operation"),
    ],
)
def test_a_rank_that_has_left_the_loop(own, cause):
    inside = Progress(step=6, epoch=2, in_loop=True, source="loop")
    ranks = ranks_of(Job(4, DDP, {1: [BARRIER, None]}), progress=lambda rank: own if rank == 1 else inside)
    assert verdict(sim.sole(*ranks)) == (cause, (1,), 60)


def test_a_link_that_is_down_does_not_explain_ranks_that_disagree():
    down = sim.port(state="down", troubles=(LinkTrouble(kind="down", severity="critical", summary="It is down."),))

    def kinds(job):
        findings = sim.why(*ranks_of(job), world_size=4, links=(down,)).findings
        return {each.kind: each.hang and each.hang.cause for each in findings}

    assert kinds(Job(3, DDP, {1: [EXTRA, *DDP]})) == {"link_down": None, "stalled": "operation"}
    assert kinds(Job(3, DDP, dead_at=8)) == {"link_down": "transport"}


def test_across_hosts_in_a_few_hundred_bytes_a_rank():
    job = Job(16, MESH, {11: [*MESH[:2], EXTRA._replace(group="tp"), *MESH[2:]]}, tp=4)
    ranks = ranks_of(job)
    found = cluster.sole(ranks[:8], ranks[8:])
    assert (found.host, *verdict(found)) == ("n2", "operation", (11,), 37)
    assert found.summary.startswith("Rank 11 on n2 called")
    assert len(msgspec.json.encode(pack_calls([job.process(rank) for rank in range(8)]))) < 8 * 400


def test_a_recorder_that_is_off_is_unchecked_in_a_hang_and_in_a_healthy_job():
    remedy = "The flight recorder is off. Set TORCH_FR_BUFFER_SIZE=2000."
    hung = sim.why(*[sim.Program(sim.only(sim.ITEM), sim.SPINNING, groups_detail=remedy)] * 2)
    healthy = sim.why(*[sim.Program(sim.step(), sim.BUSY, groups_detail=remedy)] * 2)
    for each in hung, healthy:
        assert {note.kind: note.reason for note in each.unchecked}["collectives"] == f"Ranks 0-1: {remedy}"
    assert [(each.kind, each.hang) for each in hung.findings] == [("stalled", None)]
    assert sim.was_assessed(healthy)


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ([LOSS], "unused parameter"),
        (
            [Call("world", "broadcast", 9, 31, (sim.torch("nn/parallel/distributed.py", "_sync"),)), *DDP],
            "model.module",
        ),
        ([Call("world", "all_gather", 9, 31, (sim.torch("distributed/checkpoint/a.py", "f"),)), *DDP], "state_dict"),
        ([BARRIER, None], "follows the loop"),
    ],
)
def test_the_advice_knows_the_usual_mistakes(last, words):
    assert words in Job(2, DDP, {0: last}).finding().advice


def test_two_ranks_that_both_send_first():
    send, receive = (Call("pp", name, 8, 30, to=1) for name in ("send", "recv"))
    steps = [[send, receive], [receive._replace(to=-1), send._replace(to=-1)]]
    found = Job(2, steps.__getitem__, {1: steps[1][::-1]}, pp=2).finding()
    assert verdict(found) == ("operation", (1,), 30)
    assert "one must send first" in found.advice


def test_a_call_in_a_shared_helper_is_named_with_its_caller():
    usual = LOSS._replace(inside=(Frame("reduce_mean", "/job/metrics.py", 5),))
    found = Job(2, [GRADIENTS, usual], {0: [usual._replace(line=13), GRADIENTS]}).finding()
    assert "at metrics.py:5 by way of train.py:13" in found.summary


def test_without_the_recorder_neither_of_two_waiting_cpu_ranks_is_blamed():
    found = sim.sole(*(sim.Program(sim.only(each), cpu_pct=0) for each in (sim.BACKWARD, sim.ALL_REDUCE)))
    assert found.ranks == (0, 1)
    assert "waiting in different places" in found.summary


def test_a_hung_job_keeps_its_list_of_collectives_at_a_rate_of_zero():
    (group,) = Job(2, DDP, {1: [None]}).process(0, waited_s=60).groups
    assert [(each.elements, each.per_s) for each in group.collectives] == [(21312, 0), (1, 0)]


def test_a_report_with_wild_indices_is_ignored():
    processes = {each.pid: each for each in map(Job(2, DDP, {1: [None]}).process, range(2))}
    report = pack_calls(list(processes.values()))
    assert len(unpack_ranks([(report, processes)])) == 2
    for name in ("groups", "kinds", "calls"):
        assert unpack_ranks([(msgspec.structs.replace(report, **{name: ()}), processes)]) == {}


@given(st.sets(st.integers(0, 60)) | st.builds(range, st.integers(0, 9), st.integers(0, 999), st.integers(1, 9)))
@settings(derandomize=True, database=None, deadline=None)
def test_ranks_survive_being_written_as_ranges(ranks):
    assert parse_ranks(format_ranks(ranks)) == tuple(sorted(ranks))
