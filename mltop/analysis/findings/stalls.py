"""`rank_lost` and `stalled`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from mltop.analysis.findings.activity import PEER_WAITS, current_op, is_idle, sleeps, works
from mltop.analysis.findings.device import BUSY_PCT, IDLE_PCT, figure, together
from mltop.analysis.findings.shares import MODEL, PAUSES
from mltop.analysis.findings.team import Suspect, Team
from mltop.analysis.findings.words import OTHER_NODES, capital, inside, name, others_wait, subject
from mltop.analysis.rates import mean
from mltop.model.finding import Evidence, Standstill
from mltop.model.process import Process
from mltop.model.profile import Op
from mltop.model.units import duration, plural, ranges

SHORTEST_S, _USUAL_S = 4, 7.5
_LOST_S = 3
_SETTLING_S = 1.5  # figures lag behind the stacks
_CRITICAL_STEPS = 3
# A checkpoint, an evaluation or a compilation can be waiting for something slow that mltop does not see.
_PATIENCE_S = 60
_TRAFFIC_BYTES_PER_S = 10e6
_RESTART = "If it does not move again, restart the job from its last checkpoint."
_ADVICE = {
    "data": "It waits for a batch, and nothing is loading one. Check that the storage or server with the data answers, "
    "and whether a loader worker is stuck on a lock that it inherited: multiprocessing_context='spawn' rules that out.",
    "checkpoint": "Check that the storage that it writes to answers, and is not full.",
    "compile": "No compiler is running. Look for a lock file that a killed build left in the compiler's cache.",
    "logging": "Check that whatever reads its output or receives its logs still does.",
}


def check_rank_lost(team: Team) -> Iterator[Suspect]:
    stopped = [each for each in team.members if _stopped_s(team, each) >= min(_LOST_S, team.scene.window_s / 2)]
    peers = [each for each in team.members if each not in stopped]
    if not peers or not (stopped or team.missing_ranks) or not (waited_s := _standstill_s(team, peers, _LOST_S)):
        return
    ops = [op for each in peers if (op := current_op(each))]
    if ops and not any(op.phase in (*PEER_WAITS, *MODEL, "other") for op in ops):
        return
    where = f" {inside(ops[0])}" if ops else ""
    waiting = f"{subject(peers, 'has', 'have')} waited for {duration(waited_s)}{where}."
    evidence = _evidence(team, peers, waited_s)
    if stopped:
        summary = f"{subject(stopped, 'is', 'are')} stopped, by a signal or a debugger. {waiting}"
        advice = f"To let it go on, quit the debugger or run: kill -CONT {' '.join(str(each.pid) for each in stopped)}"
        yield team.suspect(
            "rank_lost", "critical", summary, advice, evidence, stopped, current_op(stopped[0]), waited_s
        )
        return
    lost = team.missing_ranks
    summary = f"{'Ranks' if lost[1:] else 'Rank'} {ranges(lost)} {'have' if lost[1:] else 'has'} exited. {waiting}"
    advice = (
        "The job cannot go on, and holds its resources until a timeout. Find the cause in that rank's output, or with "
        "`dmesg | grep -i 'killed process'` if memory ran out. Then restart the job."
    )
    found = team.suspect("rank_lost", "critical", summary, advice, evidence, (), seen_s=waited_s)
    yield found._replace(finding=replace(found.finding, ranks=lost))


def check_stalled(team: Team) -> Iterator[Suspect]:
    members = team.members
    steps = [step_s for each in members if (step_s := team.lifelong(each).step_s)]
    least_s = max(min(max(0.75 * team.scene.window_s, SHORTEST_S), _USUAL_S), *(1.2 * each for each in steps), 0)
    if (stopped_s := min(_stopped_s(team, each) for each in members)) >= least_s:
        summary = (
            f"{subject(members, 'has', 'have')} been stopped for {duration(stopped_s)}, as by Ctrl-Z or a debugger."
        )
        advice = f"To let it go on, run fg in its shell, or: kill -CONT {' '.join(str(each.pid) for each in members)}"
        evidence = [*figure("stopped for", stopped_s, "s")]
        yield team.suspect("stalled", "warning", summary, advice, evidence, members, current_op(members[0]), stopped_s)
        return
    if _serves(team) or not (still_s := _standstill_s(team, members, least_s)):
        return
    if not any(map(current_op, members)) and not any(_gpu_util(team, each) >= BUSY_PCT for each in members):
        return  # without stacks, that looks the same as having nothing to do

    places = _group(members)
    odd = _find_odd(team, places)
    causes = odd or members
    op = current_op(causes[0]) if odd or len(places) == 1 else None
    paused = op and op.phase in PAUSES and still_s < _PATIENCE_S and causes[0].state != "disk-sleep"
    if paused or sleeps(team, causes[0]):
        severity = "info"
    else:
        severity = "critical" if steps and still_s >= _CRITICAL_STEPS * max(steps) else "warning"
    evidence = [*_evidence(team, members, still_s), *figure("step time before", max(steps, default=None), "s")]
    summary, advice = _summary(team, odd, op, still_s), _advice(team, causes, op, bool(odd))
    if op and op.phase == "data" and (in_worker := _stuck_worker(causes[0])):
        summary, op = f"{summary} A loader worker is {inside(in_worker)}.", in_worker
    found = team.suspect("stalled", severity, summary, advice, evidence, causes, op, still_s)
    standstills = (
        Standstill(
            pids=tuple(each.pid for each in group),
            ranks=tuple(each.rank for each in group if each.rank is not None),
            op=place.name,
            site=place.site,
        )
        for group in sorted(places, key=lambda group: (group[0] not in odd, len(group)))
        if members[1:] and (place := current_op(group[0]))
    )
    yield found._replace(finding=replace(found.finding, places=tuple(standstills)))


def _stopped_s(team: Team, process: Process) -> float:
    return team.scene.past.processes[process.key].held_for_s(lambda moment: moment.stopped)


def _standstill_s(team: Team, processes: Sequence[Process], least_s: float) -> float | None:
    """For how long none of them has moved or shown work, if that is long enough."""
    unchanged = [each.profile.unchanged_s for each in processes if each.profile and current_op(each)]
    still_s = min(unchanged, default=min(team.watched_s, team.scene.window_s))
    seconds = min(still_s, team.scene.window_s) - _SETTLING_S
    if still_s < least_s or team.watched_s < min(least_s, seconds):
        return None
    if any((team.port_rate(port, seconds) or 0) >= _TRAFFIC_BYTES_PER_S for port in team.ports):
        return None
    return still_s if all(works(team, each, seconds) is False for each in processes) else None


def _serves(team: Team) -> bool:
    """While a server's first rank waits for a request, the others wait for it to pass that on."""
    idle = [is_idle(team, each) for each in team.members]
    ops = [current_op(each) for each, waits in zip(team.members, idle, strict=True) if not waits]
    listening = all(op and op.name.startswith(("broadcast", "recv")) for op in ops)
    return all(idle) or (idle[0] and listening and not any(team.lifelong(each).trains for each in team.members))


def _stuck_worker(process: Process) -> Op | None:
    ops = (current_op(worker) for worker in process.workers)
    return next((op for op in ops if op and op.phase != "idle" and op.site), None)


def _gpu_util(team: Team, process: Process) -> float:
    device = team.device(process, SHORTEST_S - _SETTLING_S)
    return (device and device.util_pct) or 0


def _group(processes: Sequence[Process]) -> list[list[Process]]:
    places: defaultdict[object, list[Process]] = defaultdict(list)
    for process in processes:
        op = current_op(process)
        places[op and (op.name, op.site)].append(process)
    return list(places.values())


def _find_odd(team: Team, places: list[list[Process]]) -> list[Process]:
    """Those that the others wait for: they are in no wait for peers, or launched nothing, or are the fewest."""
    members = team.members
    ops = {each.pid: op for each in members if (op := current_op(each))}
    spinning = any(_gpu_util(team, each) >= BUSY_PCT for each in members)
    smallest, *larger = sorted(places, key=len)
    candidates = (
        [each for each in members if spinning and _gpu_util(team, each) < IDLE_PCT],
        [each for each in members if each.pid in ops and ops[each.pid].phase not in PEER_WAITS],
        smallest if larger and len(smallest) < len(larger[0]) and smallest[0].pid in ops else [],
        [each for each in members if each.pid in ops and ops[each.pid].phase != "communication"],
    )
    return next((found for found in candidates if 0 < len(found) < len(members)), [])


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


def _advice(team: Team, causes: Sequence[Process], op: Op | None, odd: bool) -> str:
    first = causes[0]
    look = f"`mltop --pid {first.pid}` shows its whole stack and its other threads."
    if first.state == "disk-sleep":
        place = next(
            (f" ({each.waits_in})" for each in first.threads or () if each.tid == first.pid and each.waits_in), ""
        )
        return f"It is blocked in the kernel{place}, mostly on storage. Check its mounts, and look in dmesg."
    if op and op.phase in _ADVICE:
        return f"{_ADVICE[op.phase]} {look}"
    if op and op.phase not in (*PEER_WAITS, *MODEL):
        return f"Find out what that line waits for: a lock, a file or a server. {look}"
    if odd and op and op.phase == "communication":
        return f"It is in another collective than the others. Look for a branch that only it takes. {look}"
    if odd:
        return f"It has not joined the collective that the others are in. Look for a branch that only it takes. {look}"
    if not team.distributed:
        if team.device(first):
            return f"A kernel may never end. Look for an Xid in dmesg. {_RESTART}"
        return f"It waits inside the framework, as on a lock or an empty input queue. {look}"
    if team.unwatched_count:
        return (
            f"{plural(team.unwatched_count, 'more rank')} on this host went unwatched. Run: mltop why --pid {first.pid}"
        )
    mismatch = (
        "Ranks may have issued different collectives, as when one has fewer batches or skips a step. "
        "TORCH_DISTRIBUTED_DEBUG=DETAIL finds that in the next run."
    )
    if first.nccl and first.gpus:
        mismatch += " `mltop why --nccl-ras` shows which rank has launched fewer."
    return f"The cause may be on another node. {OTHER_NODES} {mismatch}" if team.remote_count else mismatch


def _evidence(team: Team, processes: Sequence[Process], still_s: float) -> Iterator[Evidence]:
    seconds = min(still_s, team.scene.window_s) - _SETTLING_S
    yield from figure("stacks unchanged for" if any(map(current_op, processes)) else "no work for", still_s, "s")
    yield from figure("CPU use", mean(team.mean(each, "cpu_pct", seconds) for each in processes), "pct")
    if devices := [device for each in processes if (device := team.device(each, seconds))]:
        yield from together(devices).evidence()
    yield from figure("RDMA traffic", mean(team.port_rate(port, seconds) for port in team.ports), "bytes_per_s")
