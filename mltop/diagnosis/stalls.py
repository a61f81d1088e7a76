"""`rank_lost` and `stalled`."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from mltop.diagnosis.activity import current_op, is_idle, sleeps, works
from mltop.diagnosis.device import BUSY_PCT, figure, together
from mltop.diagnosis.standing import (
    AFTER_EXIT,
    Stand,
    advise,
    find_odd,
    find_sleepers,
    group,
    list_places,
    may_wait_for_peers,
    suggest_mismatch,
)
from mltop.diagnosis.team import Suspect, Team
from mltop.diagnosis.words import capital, inside, name, others_wait, subject
from mltop.model.arithmetic import mean
from mltop.model.finding import Evidence
from mltop.model.process import Process
from mltop.model.profile import PAUSES, Op
from mltop.model.units import duration, numbered, plural

SHORTEST_S, _USUAL_S = 4, 7.5
LOST_S = 3
SETTLING_S = 1.5  # figures lag behind the stacks
_CRITICAL_STEPS = 3
# A checkpoint, an evaluation or a compilation can be waiting for something slow that mltop does not see.
_PATIENCE_S = 60
# A healthy loop can spend 99.8% of its time in one wait for the GPU, so it takes many samples to see it move.
_UNSEEN_SAMPLES, _UNSEEN_ALARM_SAMPLES = 300, 3000
_TRAFFIC_BYTES_PER_S = 10e6
_RESTART = "If it does not move again, restart the job from its last checkpoint."


def check_rank_lost(team: Team) -> Iterator[Suspect]:
    stopped = [each for each in team.members if stopped_for_s(team, each) >= min(LOST_S, team.scene.window_s / 2)]
    peers = [each for each in team.members if each not in stopped]
    if not peers or not (stopped or team.missing_ranks) or not (waited_s := standstill_s(team, peers, LOST_S)):
        return
    ops = [op for each in peers if (op := current_op(each))]
    if not may_wait_for_peers(ops):
        return
    where = f" {inside(ops[0])}" if ops else ""
    waiting = f"{subject(peers, 'has', 'have')} waited for {duration(waited_s)}{where}."
    evidence = _evidence(team, peers, waited_s)
    if stopped:
        summary = f"{subject(stopped, 'is', 'are')} stopped, by a signal or a debugger. {waiting}"
        advice = f"To resume, quit the debugger or run: kill -CONT {' '.join(str(each.pid) for each in stopped)}"
        yield team.suspect(
            "rank_lost", "critical", summary, advice, evidence, stopped, current_op(stopped[0]), waited_s
        )
        return
    lost = team.missing_ranks
    summary = f"{numbered('Rank', lost)} {'have' if lost[1:] else 'has'} exited. {waiting}"
    found = team.suspect("rank_lost", "critical", summary, AFTER_EXIT, evidence, (), seen_s=waited_s)
    yield found._replace(finding=replace(found.finding, ranks=lost))


def check_stalled(team: Team) -> Iterator[Suspect]:
    members = team.members
    steps = [step_s for each in members if (step_s := team.lifelong(each).step_s)]
    least_s = least_stall_s(team.scene.window_s, max(steps, default=0))
    if (stopped_s := min(stopped_for_s(team, each) for each in members)) >= least_s:
        summary = (
            f"{subject(members, 'has', 'have')} been stopped for {duration(stopped_s)}, as by Ctrl-Z or a debugger."
        )
        advice = f"To resume, run fg in the job's shell, or: kill -CONT {' '.join(str(each.pid) for each in members)}"
        evidence = [*figure("stopped for", stopped_s, "s")]
        yield team.suspect("stalled", "warning", summary, advice, evidence, members, current_op(members[0]), stopped_s)
        return
    if serves(team) or not (still_s := standstill_s(team, members, least_s)):
        return
    stands = [stand_of(team, each) for each in members]
    if not any(each.op or each.gpu_util_pct >= BUSY_PCT for each in stands):
        return  # without stacks, that looks the same as having nothing to do

    places, odd_stands = group(stands), find_odd(stands)
    odd = [each.process for each in odd_stands]
    causes = odd or members
    op = current_op(causes[0]) if odd or len(places) == 1 else None
    paused = op and op.phase in PAUSES and still_s < _PATIENCE_S and causes[0].state != "disk-sleep"
    unseen = not find_sleepers(stands) and all(_waits_unseen(team, each, still_s) for each in members)
    samples = still_s * sum(profile.samples / profile.window_s for _, profile in team.sampled)
    if unseen and samples < _UNSEEN_SAMPLES:
        return
    if paused or sleeps(team, causes[0]) or (unseen and (still_s < _PATIENCE_S or samples < _UNSEEN_ALARM_SAMPLES)):
        severity = "info"
    else:
        severity = "critical" if steps and still_s >= _CRITICAL_STEPS * max(steps) and not unseen else "warning"
    evidence = [*_evidence(team, members, still_s), *figure("step time before", max(steps, default=None), "s")]
    summary, advice = _summary(team, odd, op, still_s), _advice(team, causes[0], op, bool(odd))
    if unseen:
        where = f" {inside(op)}" if op and len(places) == 1 else ""
        summary = (
            f"{subject(members, 'has', 'have')} not moved for {duration(still_s)}{where}. "
            "That is a hang, or very long kernels: the job's own use of the GPU is unknown."
        )
    if op and op.phase == "data" and (in_worker := stuck_worker(causes[0])):
        summary, op = f"{summary} A loader worker is {inside(in_worker)}.", in_worker
    found = team.suspect("stalled", severity, summary, advice, evidence, causes, op, still_s)
    yield found._replace(finding=replace(found.finding, places=list_places(stands, odd_stands) if members[1:] else ()))


def least_stall_s(window_s: float, step_s: float) -> float:
    return max(min(max(0.75 * window_s, SHORTEST_S), _USUAL_S), 1.2 * step_s)


def stand_of(team: Team, process: Process) -> Stand:
    device = team.device(process, SHORTEST_S - SETTLING_S)
    waits_in = main.waits_in if (main := process.main_thread) else None
    return Stand(process, current_op(process), (device and device.util_pct) or 0, waits_in)


def stuck_worker(process: Process) -> Op | None:
    ops = (current_op(worker) for worker in process.workers)
    return next((op for op in ops if op and op.phase != "idle" and op.site), None)


def stopped_for_s(team: Team, process: Process) -> float:
    return team.scene.past.processes[process.key].held_for_s(lambda moment: moment.stopped)


def standstill_s(team: Team, processes: Sequence[Process], least_s: float) -> float | None:
    """For how long none of them has moved or shown work, if that is long enough."""
    unchanged = [each.profile.unchanged_s for each in processes if each.profile and current_op(each)]
    still_s = min(unchanged, default=min(team.watched_s, team.scene.window_s))
    seconds = _settled_s(team, still_s)
    if still_s < least_s or team.watched_s < min(least_s, seconds):
        return None
    if any((team.port_rate(port, seconds) or 0) >= _TRAFFIC_BYTES_PER_S for port in team.ports):
        return None
    still = (works(team, each, seconds) is False or _waits_unseen(team, each, still_s) for each in processes)
    return still_s if all(still) else None


def _settled_s(team: Team, still_s: float) -> float:
    """Returns how many of the last seconds have figures that fall wholly into the standstill."""
    return min(still_s, team.scene.window_s) - SETTLING_S


def _waits_unseen(team: Team, process: Process, still_s: float) -> bool:
    """Whether the process may be waiting for its GPU, while no figure tells if that GPU is doing its work."""
    seconds = _settled_s(team, still_s)
    return process.on_gpu and current_op(process) is not None and works(team, process, seconds) is None


def serves(team: Team) -> bool:
    """While a server's first rank waits for a request, the others wait for it to pass that on."""
    idle = [is_idle(team, each) for each in team.members]
    ops = [current_op(each) for each, waits in zip(team.members, idle, strict=True) if not waits]
    listening = all(op and op.name.startswith(("broadcast", "recv")) for op in ops)
    return all(idle) or (idle[0] and listening and not any(team.lifelong(each).trains for each in team.members))


def _summary(team: Team, odd: Sequence[Process], op: Op | None, still_s: float) -> str:
    members, lasted, where = team.members, duration(still_s), f" {inside(op)}" if op else ""
    if odd:
        waiting = others_wait(len(members) - len(odd), "them" if odd[1:] else "it")
        return f"{subject(odd, 'has', 'have')} been stuck for {lasted}{where}. {waiting}"
    if not members[1:]:
        return f"{capital(name(members))} has been stuck for {lasted}{where}, and nothing shows work."
    everyone = f"{'Both' if len(members) == 2 else f'All {len(members)}'} ranks{' here' * bool(team.remote_count)}"
    if op:
        return f"{everyone} have been stuck for {lasted}, all alike{where}."
    if any(map(current_op, members)):
        return f"{everyone} have been stuck for {lasted}, waiting in different places."
    return f"{everyone} seem stuck: for {lasted} their GPUs have read as utilized, yet done no work."


def _advice(team: Team, first: Process, op: Op | None, odd: bool) -> str:
    look = f"`mltop --pid {first.pid}` shows its whole stack and its other threads."
    if advice := advise(stand_of(team, first), op, look, odd=odd):
        return advice
    if not team.distributed:
        if any(thread.name.startswith("pt_nccl") for thread in first.threads or ()):
            return f"It is in an NCCL group, and no peer is in sight: one may have exited. {_RESTART}"
        if team.device(first) and (first.on_gpu or first.nccl):
            return f"A kernel may never end. Look for an Xid in dmesg. {_RESTART}"
        return f"It waits inside the framework, as on a lock or an empty input queue. {look}"
    if team.unwatched_count:
        return (
            f"{plural(team.unwatched_count, 'more rank')} on this host went unwatched. Run: mltop why --pid {first.pid}"
        )
    mismatch = suggest_mismatch(first)
    if first.nccl and first.on_gpu:
        mismatch += " `mltop why --nccl-ras` shows which rank has launched fewer."
    return f"The cause may be on another node.{team.other_nodes} {mismatch}" if team.remote_count else mismatch


def _evidence(team: Team, processes: Sequence[Process], still_s: float) -> Iterator[Evidence]:
    seconds = _settled_s(team, still_s)
    yield from figure("stacks unchanged for" if any(map(current_op, processes)) else "no work for", still_s, "s")
    yield from figure("CPU use", mean(team.mean(each, "cpu_pct", seconds) for each in processes), "pct")
    if devices := [device for each in processes if (device := team.device(each, seconds))]:
        yield from together(devices).evidence()
    yield from figure("RDMA traffic", mean(team.port_rate(port, seconds) for port in team.ports), "bytes_per_s")
