"""How simulated jobs end, from readings of their exits."""

from datetime import timedelta
from signal import SIGKILL, SIGSEGV, SIGTERM

import pytest
from msgspec.structs import replace

from mltop.diagnosis.engine import Diagnosis, Engine
from mltop.diagnosis.facts import HostFacts
from mltop.diagnosis.verdict import judge_round
from mltop.model.ending import ExitReading, Exits, Raised
from mltop.model.gpu import Xid
from mltop.model.log import LogDigest, LogEvent, LogLine
from mltop.model.process import Process
from tests.diagnosis import simulated as sim
from tests.diagnosis.simulated import GIB, Program, between, only, step
from tests.outputs import made

DEATH_S = 12


def at(seconds):
    return made.NOW + timedelta(seconds=seconds)


def event(what, number, **fields):
    return LogEvent(what=what, line=LogLine("out.log", number, f"line {number}"), **fields)


RAISED = event("exception", 7, rank=1, error_type="ValueError", message="bad", site="/job/train.py:11", uncaught=True)


def watch(*programs, ends, events=(), seconds=30, change=lambda _, snapshot: snapshot, named=True, **options):
    """A judged snapshot for each second. `ends` has the time and the status, as `subprocess` gives it, by rank."""
    diagnosis, judged, keys = Diagnosis(attached=named, named=named), [], {}
    logs = (LogDigest(file="out.log", events=tuple(events)),) if events else ()
    for second, snapshot in enumerate(sim.play(*programs, seconds=seconds, steady=True, **options)):
        keys |= {each.pid - 100: each.key for each in snapshot.processes}
        gone = {rank: end for rank, end in ends.items() if end[0] <= second}
        readings = tuple(
            ExitReading(
                process=keys[rank],
                time=at(time),
                exit_code=status if status is not None and status >= 0 else None,
                signal=-status if status and status < 0 else None,
                logs=tuple(each.file for each in logs),
            )
            for rank, (time, status) in gone.items()
            if second - time < 60
        )
        left = tuple(each for each in snapshot.processes if each.pid - 100 not in gone)
        jobs = tuple(replace(each, missing_ranks=tuple(gone)) for each in snapshot.jobs if left)
        diagnosis.note_exits(Exits(readings, logs if readings else ()))
        judged.append(diagnosis.attach(change(second, replace(snapshot, processes=left, jobs=jobs))))
    return judged


def ranks(count=3, **fields):
    return [Program(step(), progress=sim.counter(total_steps=5000), **fields) for _ in range(count)]


def waiting(**fields):
    return Program(between(DEATH_S, 999, only(sim.ALL_REDUCE), step()), cpu_pct=1, **fields)


def test_the_rank_that_raised_is_named_though_its_peers_exit_first_and_it_stays():
    events = [event("peer_lost", 3, rank=0, error_type="RuntimeError", uncaught=True), RAISED]
    last = watch(
        *ranks(), ends={0: (11.5, 1), 1: (11.6, 1), 2: (11.7, -SIGTERM)}, events=events, seconds=80, rate_hz=30
    )[-1]
    (found,) = last.findings
    assert (found.kind, found.severity, found.ranks, found.pids) == ("crashed", "critical", (1,), (101,))
    assert found.summary == "Rank 1 raised ValueError at train.py:11: bad. The last step seen was 1,110 of 5,000."
    assert found.symptoms == (
        "Rank 0 lost the connection to a peer.",
        "Then rank 2 got SIGTERM, as the job was torn down.",
    )
    assert (found.lines[0].number, found.since, found.ending.last_op.phase) == (7, at(11.6), "backward")
    assert last.endings == (found.ending,)


@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [
        (-SIGSEGV, "crashed", "died of SIGSEGV"),
        (-SIGKILL, "killed", "was killed by SIGKILL"),
        (3, "crashed", "status 3"),
    ],
)
def test_without_a_log_the_first_status_decides(status, kind, words):
    (found,) = watch(*ranks(), ends={2: (11.1, status), 0: (11.5, 1), 1: (11.6, -SIGTERM)})[-1].findings
    assert (found.kind, found.ranks) == (kind, (2,))
    assert words in found.summary


def test_a_job_that_finished_is_clear_whatever_its_log_holds():
    last = watch(*ranks(), ends={0: (20, 0), 1: (DEATH_S, 0), 2: (DEATH_S, 0)}, events=[RAISED])
    assert [each.kind for snapshot in last for each in snapshot.findings] == []
    assert last[15].endings == ()
    assert [(each.outcome, each.running) for each in last[-1].endings] == [("finished", False)]
    assert judge_round(last[-1:]).state == "clear"


@pytest.mark.parametrize("named", [True, False])
def test_an_end_without_evidence_is_unknown_even_beside_a_job_that_goes_on(named):
    last = watch(*ranks(2), ends={1: (DEATH_S, None)}, world_size=1, named=named)[-1]
    assert (last.findings, last.endings[0].outcome) == ((), "unknown")
    assert judge_round((last,)).doubts[0].startswith("PID 101 exited, and it is unknown why")


def test_a_lost_rank_gains_the_reason_and_gives_way_to_the_ending_once_its_peers_have_gone():
    judged = watch(waiting(), Program(step()), ends={1: (DEATH_S, 1), 0: (25, 1)}, events=[RAISED])
    kinds = [tuple(each.kind for each in snapshot.findings) for snapshot in judged]
    assert list(dict.fromkeys(kinds)) == [(), ("rank_lost",), ("crashed",)]
    assert kinds[25] == ("crashed",)
    lost = judged[24].findings[0]
    assert "Rank 1 raised ValueError at train.py:11" in lost.summary
    assert (lost.site, lost.ending.running, lost.lines[0].number) == ("/job/train.py:11", True, 7)


@pytest.mark.parametrize("uncaught", [True, False])
def test_a_rank_that_is_stuck_on_its_way_out(uncaught):
    raised = Raised(error_type="KeyError", site="/job/train.py:11", uncaught=uncaught)
    culprit = Program(
        between(DEATH_S, 999, only(sim.BARRIER), step()), cpu_pct=1, exception=lambda t: raised if t > DEATH_S else None
    )
    (found,) = watch(waiting(), culprit, ends={})[-1].findings
    assert (found.kind, found.ranks, found.ending.running) == ("crashed", (1,), True)
    assert found.summary.startswith("Rank 1 raised KeyError at train.py:11.")
    assert "stuck on its way out, in barrier at train.py:21" in found.summary


def test_an_exception_that_is_being_handled_is_no_crash_while_the_job_moves():
    judged = watch(*ranks(2, exception=Raised(error_type="ImportError")), ends={})
    assert [each for snapshot in judged for each in (*snapshot.findings, *snapshot.endings)] == []


def test_a_timeout_blames_the_rank_that_was_seen_to_hang():
    culprit = Program(between(DEATH_S, 999, only(sim.LOCK), step()), cpu_pct=0)
    events = [event("timeout", 9, rank=0, error_type="RuntimeError", uncaught=True, site="/job/train.py:13")]
    (found,) = watch(waiting(), culprit, ends={0: (28, 1), 1: (28.2, -SIGTERM)}, events=events, seconds=45)[-1].findings
    assert (found.kind, found.ending.cause, found.ranks, found.site) == ("crashed", "timeout", (1,), "/job/train.py:19")


def test_gpu_memory_that_had_been_growing():
    figures = {"asked_bytes": 2.0 * GIB, "free_bytes": 1.0 * GIB, "total_bytes": 80.0 * GIB}
    events = [event("gpu_memory", 5, error_type="OutOfMemoryError", uncaught=True, figures=figures)]
    leaking = Program(step(), sim.BUSY, gpu_memory=lambda time: (20 + time) * GIB)
    (found,) = watch(leaking, ends={0: (58, 1)}, events=events, seconds=60)[-1].findings
    assert (found.kind, found.gpus) == ("out_of_memory", (0,))
    assert "It asked for 2.0 GiB, with 1.0 GiB of 80.0 GiB free. Its memory had grown by" in found.summary
    assert "outlives its step" in found.advice


def test_a_cuda_error_is_joined_to_the_xid_of_its_own_gpu():
    def gpu(code):
        xids = (Xid(code=code, time=at(11), severity="warning", meaning="Meaning."),)
        return between(11, 999, sim.BUSY | {"xids": xids}, sim.BUSY)

    events = [event("cuda_error", 5, rank=1, error_type="AcceleratorError", uncaught=True)]
    last = watch(
        Program(step(), gpu(13)), Program(step(), gpu(31)), ends={1: (12, 1), 0: (12.5, -SIGTERM)}, events=events
    )
    assert "Its GPU reported Xid 31." in last[-1].findings[0].summary


def test_a_parameter_server_that_exits_while_workers_wait_is_a_lost_rank():
    server = Program(only(sim.SERVE), role="ps", rank=0, world_size=1, cpu_pct=0)
    found = watch(waiting(role="worker", world_size=1), server, ends={1: (DEATH_S, -SIGKILL)})[-1].findings
    assert [each.kind for each in found] == ["rank_lost"]
    assert found[0].summary.endswith("Parameter server 0 was killed by SIGKILL.")


def test_a_job_that_its_launcher_keeps_restarting():
    launcher = Process(pid=99, start_time=made.NOW, role="launcher", framework="pytorch", job="job")
    diagnosis, seen, exits = Diagnosis(attached=True, named=True), [], ()
    for second, snapshot in enumerate(sim.play(*ranks(2), seconds=35, steady=True)):
        start = second // 10
        changes = {"ppid": 99, "start_time": at(10 * start)}
        alive = tuple(replace(each, pid=each.pid + 10 * start, **changes) for each in snapshot.processes)
        if second % 10 == 9:
            exits += (
                ExitReading(process=alive[1].key, time=at(second - 0.5), signal=SIGSEGV),
                ExitReading(process=alive[0].key, time=at(second - 0.4), signal=SIGTERM),
            )
            alive = ()
        diagnosis.note_exits(Exits(exits))
        seen.append(diagnosis.attach(replace(snapshot, processes=(launcher, *alive))).findings)
    (once,), (again,) = seen[15], seen[35]
    assert (once.severity, once.ending.restarts, once.ending.running) == ("warning", 1, True)
    assert (again.id, again.severity, again.ending.restarts, again.ranks) == (once.id, "critical", 3, (1,))
    assert again.summary.endswith("Its launcher keeps restarting it: 3 times so far.")


@pytest.mark.parametrize(("named", "kinds"), [(True, ["crashed"]), (False, [])])
def test_an_ending_goes_once_a_newer_job_has_long_run_unless_its_job_was_named(named, kinds):
    def start_late(second, snapshot):
        late = (replace(each, start_time=at(20)) for each in snapshot.processes if each.pid == 100 and second > 20)
        return replace(snapshot, processes=(*late, *(each for each in snapshot.processes if each.pid != 100)))

    unsampled = Program(None), Program(None)
    judged = watch(*unsampled, ends={1: (12, 1)}, world_size=1, seconds=630, change=start_late, named=named)
    assert [each.kind for each in judged[600].findings] == ["crashed"]
    assert [each.kind for each in judged[-1].findings] == kinds


@pytest.mark.parametrize(("asked", "outcomes"), [((7,), ["finished"]), ((8,), [])])
def test_among_other_processes_an_idle_ones_end_is_told_only_if_it_was_asked_for(asked, outcomes):
    diagnosis, idle = Diagnosis(named=True), made.process(7)
    diagnosis.note_asked(asked)
    diagnosis.attach(made.snapshot(processes=(idle,)))
    diagnosis.note_exits(Exits((ExitReading(process=idle.key, time=at(1), exit_code=0),)))
    assert [each.outcome for each in diagnosis.attach(made.snapshot(time=at(1))).endings] == outcomes


def test_an_exception_whose_cleanup_hangs_stays_the_cause_after_the_timeout():
    raised = Raised(error_type="KeyError", site="/job/train.py:11")
    culprit = Program(
        between(DEATH_S, 999, only(sim.BARRIER), step()), cpu_pct=1, exception=lambda t: raised if t > DEATH_S else None
    )
    events = [event("timeout", 9, rank=0, error_type="RuntimeError", uncaught=True), event("teardown", 10, pid=101)]
    judged = watch(waiting(), culprit, ends={0: (26, 1), 1: (29, -SIGTERM)}, events=events, seconds=40)
    endings = [each.ending for snapshot in judged[25:] for each in snapshot.findings]
    assert {(each.rank, each.error_type) for each in endings} == {(1, "KeyError")}


def test_an_ending_keeps_its_symptoms_when_it_replaces_a_slowdown():
    slow = [Program(step((sim.DATA, 0.5))) for _ in range(2)]
    judged = watch(*slow, ends={1: (20, -SIGSEGV), 0: (20, -SIGTERM)}, seconds=21)
    assert [each.kind for each in judged[19].findings] == ["input_bound"]
    assert [each.symptoms for each in judged[21].findings] == [("Then rank 0 got SIGTERM, as the job was torn down.",)]


@pytest.mark.parametrize(("stack", "lost"), [(sim.SLEEP, False), (sim.BARRIER, True)])
def test_a_rank_that_has_exited_with_0_is_lost_only_if_its_peers_wait_for_it(stack, lost):
    last = watch(Program(between(DEATH_S, 999, only(stack), step()), cpu_pct=0), Program(step()), ends={1: (12, 0)})[-1]
    assert ("rank_lost" in [each.kind for each in last.findings]) is lost


def test_two_jobs_of_one_script_keep_their_own_parts_of_its_log():
    first, second = (replace(made.process(pid, ppid=7), start_time=at(start)) for pid, start in ((100, 0), (101, 4.99)))
    raised = [event("exception", line, error_type=name, uncaught=True) for line, name in ((1, "Old"), (9, "New"))]
    exits = [
        ExitReading(process=each.key, time=at(time), exit_code=1, logs=("out.log",))
        for each, time in ((first, 5), (second, 10))
    ]
    diagnosis = Diagnosis(attached=True, named=True)
    for time in range(12):
        count, running = time // 5, (first,) if time < 5 else (second,) if 6 < time < 10 else ()
        diagnosis.note_exits(Exits(tuple(exits[:count]), (LogDigest(file="out.log", events=tuple(raised[:count])),)))
        last = diagnosis.attach(made.snapshot(time=at(time), processes=running))
    assert [(each.pids, each.ending.error_type, each.symptoms) for each in last.findings] == [
        ((100,), "Old", ()),
        ((101,), "New", ()),
    ]


def test_launchers_above_one_another_end_with_their_ranks_as_one_job():
    step_daemon = Process(pid=98, start_time=at(-3), role="launcher", job="tasks")
    torchrun = Process(pid=99, ppid=98, start_time=at(-2), role="launcher", job="job")
    rank = Process(pid=100, ppid=99, start_time=at(-1), job="job", rank=0, world_size=1)
    engine, snapshots = Engine(10, stream=True), (made.snapshot(processes=(step_daemon, torchrun, rank)),)
    engine.judge(snapshots, [HostFacts()])
    (last,) = engine.conclude(snapshots, [LogDigest(file="sacct", events=(event("time_limit", 1),))], snapshots)
    assert [(each.job, each.cause) for each in last.endings] == [("job", "time_limit")]
