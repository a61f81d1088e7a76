"""What could not be looked for, and why. Each kind says what it needs, and this file says what is missing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import countOf

from mltop.diagnosis.candidate import Candidate, Skipped
from mltop.diagnosis.checks import KINDS, straggler
from mltop.diagnosis.context import HostContext, LocalRanks
from mltop.diagnosis.job import JobContext
from mltop.diagnosis.kind import Need
from mltop.diagnosis.signals.health import PROGRESS, find_unproven
from mltop.diagnosis.signals.idleness import is_idle
from mltop.diagnosis.signals.progress import SHORTEST_STALL_S
from mltop.diagnosis.signals.serving import load_of, skipped_for_metrics
from mltop.diagnosis.words import GPU_NOT_NAMED, NO_JOB, OTHER_NODES
from mltop.model.finding import Unchecked
from mltop.model.gpu import BUSY_PCT
from mltop.model.hosts import host_ranges
from mltop.model.process import Process
from mltop.model.profile import NO_FRAMES, Op, Profile
from mltop.model.rank_groups import GroupKey, is_rank
from mltop.model.snapshot import Round
from mltop.model.units import plural, ranges, short_site

_NEEDING = {need: tuple(kind.name for kind in KINDS.values() if need in kind.needs) for need in Need}
# No kind of its own: hangs and stragglers are still found without the flight recorder, but from less evidence.
_COLLECTIVES = "collectives"
UNCHECKED_KINDS = (PROGRESS, *KINDS, _COLLECTIVES)
_WATCH_LONGER = "mltop why watches for 10 s by default."
_NO_FRAMES = "frames that py-spy cannot read, as from a path that is not UTF-8, or outside Python"
_UNREADABLE_PCT = 25
_RECENT_S = 10
_NONE: set[str] = set()


def list_unchecked(
    skipped: Mapping[str, Sequence[Skipped]], candidates: Sequence[Candidate]
) -> dict[str, tuple[Unchecked, ...]]:
    """Return one reason for each kind, by host. A kind that has been found was checked after all."""
    # A finding across hosts counts on all of them, which None stands for.
    found: defaultdict[tuple[str | None, GroupKey | None], set[str]] = defaultdict(set)  # kinds, by host and group
    for each in candidates:
        kinds = {each.finding.kind, PROGRESS} if each.finding.kind == "stalled" else {each.finding.kind}
        for group in (None, *each.groups):
            found[None if each.finding.hosts else each.finding.host, group] |= kinds
    unchecked = {}
    for host, notes in skipped.items():
        reasons: defaultdict[str, dict[GroupKey | None, str]] = defaultdict(dict)
        for note in notes:
            answered = found.get((host, note.group), _NONE) | found.get((None, note.group), _NONE) if found else _NONE
            for kind in note.kinds:
                if kind not in answered:
                    reasons[kind].setdefault(note.group, note.reason)
        unchecked[host] = tuple(
            Unchecked(kind, _first_reason(reasons[kind])) for kind in UNCHECKED_KINDS if kind in reasons
        )
    return unchecked


def _first_reason(by_group: Mapping[GroupKey | None, str]) -> str:
    group, reason = next(iter(by_group.items()))
    others = len(by_group) - countOf(by_group.values(), reason)
    count = others - (by_group.get(None, reason) != reason) if group else 0  # None stands for the whole host
    return f"{reason} {plural(count, 'other job')} could not be checked either." if count else reason


def skipped_in_cluster(snapshots: Round, jobs: Sequence[JobContext], *, has_endings: bool) -> Iterator[Skipped]:
    """Yield notes on remote hosts that do not answer or have no job, and on ranks that are on none of them."""
    no_job = not any(is_rank(each) for snapshot in snapshots if snapshot.reached for each in snapshot.processes)
    for snapshot in snapshots:
        if (transport := snapshot.source("transport")) and not snapshot.reached:
            yield Skipped(_NEEDING[Need.EVERY_HOST], transport.detail or transport.state, host=snapshot.host.name)
        elif transport and no_job and not has_endings:
            yield Skipped(_NEEDING[Need.JOB], NO_JOB, host=snapshot.host.name)
    for job in jobs:
        if job.across_hosts and (unseen := job.unseen_ranks):
            reason = f"{plural(len(unseen), 'rank')} of its job ({ranges(unseen)}) cannot be seen on these hosts."
            if job.round.silent_hosts and (waiting := [host for host, each in job.hosts.items() if each.quiet_wait]):
                reason += f" Those on {host_ranges(waiting)} spend much of their time waiting for peers."
            yield Skipped(_NEEDING[Need.ALL_RANKS], reason, job.group.key, job.ranks[0].host)


def skipped_on_host(host: HostContext, *, has_exits: bool) -> Iterator[Skipped]:
    """Yield notes on a host without jobs or processes. A job that was seen to exit has its ending instead."""
    snapshot = host.snapshot
    stacks, processes = snapshot.source("stacks"), snapshot.source("processes")
    if processes and processes.state != "ok":
        yield Skipped(_NEEDING[Need.JOB], f"Processes cannot be read. {processes.detail}")
    if (exits := snapshot.source("exits")) and exits.state == "failed":
        yield Skipped(_NEEDING[Need.EXITS], f"Exits cannot be read. {exits.detail}")
    if not host.groups and not host.in_cluster and not (has_exits and host.attached):
        launcher = next((each for each in snapshot.processes if each.role == "launcher"), None)
        reason = launcher and f"PID {launcher.pid} is a launcher without ranks at the moment."
        yield Skipped(_NEEDING[Need.JOB], reason or (host.attached and stacks and stacks.detail) or NO_JOB)
    if rules := snapshot.source("rules"):
        yield Skipped(_NEEDING[Need.SOURCE_LINES], rules.detail or rules.state)


def skipped_on_hardware(host: HostContext) -> Iterator[Skipped]:
    """Yield notes on GPUs and RDMA ports that cannot be read. Hardware that the host does not have needs none."""
    if reason := _why_no_gpus(host):
        yield Skipped(_NEEDING[Need.GPU_DRIVER], reason)
    if (rdma := host.snapshot.source("rdma")) and rdma.state not in ("ok", "unavailable"):
        yield Skipped(_NEEDING[Need.RDMA], rdma.detail or rdma.state)


def skipped_in_group(group: LocalRanks) -> Iterator[Skipped]:
    yield from _lacks_stacks(group)
    yield from _lacks_gpu_usage(group)
    yield from _lacks_peers(group)
    yield from list(_lacks_source_lines(group)) or find_unproven(group)
    if group.distributed and (silent := [each for each in group.processes if each.groups_detail]):
        yield group.skipped([_COLLECTIVES], silent[0].groups_detail or "", silent)
    yield from _lacks_time(group)


def skipped_in_server(server: LocalRanks) -> Iterator[Skipped]:
    if load_of(server).requests_waiting is None:
        yield skipped_for_metrics(server, _NEEDING[Need.REQUESTS])
    yield from _lacks_time(server)


def _lacks_time(group: LocalRanks) -> Iterator[Skipped]:
    if group.watched_s < SHORTEST_STALL_S:
        reason = f"it takes {SHORTEST_STALL_S} s of watching. {_WATCH_LONGER}"
        yield group.skipped(_NEEDING[Need.SEVERAL_SECONDS], reason)


def _lacks_stacks(group: LocalRanks) -> Iterator[Skipped]:
    sampled = {process.pid for process, _ in group.sampled}
    if not (unsampled := [each for each in group.processes if each.pid not in sampled]):
        return
    if unsampled[0].profile_state == "off":
        stacks = group.host.snapshot.source("stacks")
        reason = (stacks and stacks.detail) or "Stacks are taken only of the job that is open."
        yield Skipped(_NEEDING[Need.STACKS], reason, group.key)
    else:
        reason = unsampled[0].profile_detail or f"Too few samples. {_WATCH_LONGER}"
        yield group.skipped(_NEEDING[Need.STACKS], reason, unsampled)


def _lacks_gpu_usage(group: LocalRanks) -> Iterator[Skipped]:
    usages = group.gpu_usages(_RECENT_S)
    if any(usage.idle_pct is None for usage in usages):
        details = filter(None, (group.host.gpus[index].detail for usage in usages for index in usage.indices))
        detail = _why_no_gpus(group.host) or next(details, "" if usages[0].indices else GPU_NOT_NAMED)
        pointless = () if group.distributed else _NEEDING[Need.ALIKE_PEERS]
        kinds = (kind for kind in _NEEDING[Need.GPU_USAGE] if kind not in pointless)
        yield group.skipped(kinds, f"it is unknown how busy the GPU is. {detail}")


def _lacks_peers(group: LocalRanks) -> Iterator[Skipped]:
    if group.unwatched_count:
        others = plural(group.unwatched_count, "other rank")
        yield group.skipped(_NEEDING[Need.ALIKE_PEERS], f"--pid, --user or --gpu leaves out {others} on this host.")
        return
    if group.distributed and group.is_pipeline:
        has_likes = all(group.like_group(each) is not None for each in group.processes)
        kinds = [kind for kind in _NEEDING[Need.ALIKE_PEERS] if not (has_likes and kind == straggler.KIND.name)]
        yield group.skipped(kinds, "pipeline stages differ, and wait unequally by design.")
        if not has_likes:
            return
    if group.remote_count and not group.host.in_cluster:
        reason = f"The job has {plural(group.remote_count, 'rank')} on other nodes. {OTHER_NODES}"
        yield Skipped(_NEEDING[Need.ALL_RANKS], reason, group.key)


def _lacks_source_lines(group: LocalRanks) -> Iterator[Skipped]:
    """Yield notes on time in source that cannot be read. A busy GPU excuses it."""
    for process, profile in group.sampled:
        gpu = group.gpu_usage(process)
        if gpu and gpu.works and (gpu.util_pct or 0) >= BUSY_PCT:
            continue
        idle = is_idle(group, process)
        unreadable = [op for op in profile.ops if _is_unreadable(op, process, profile, idle=idle)]
        if (pct := sum(op.pct for op in unreadable)) >= _UNREADABLE_PCT:
            file = short_site((unreadable[0].site or "").rpartition(":")[0])
            where = f"{file}, which cannot be read or no longer fits the running code" if file else _NO_FRAMES
            yield group.skipped(_NEEDING[Need.SOURCE_LINES], f"{pct:.0f}% of its time is in {where}.", [process])


def _is_unreadable(op: Op, process: Process, profile: Profile, *, idle: bool) -> bool:
    """Return whether the op lacks source that could have shown that it loads data, or waits in a training loop."""
    file = (op.site or "").rpartition(":")[0]
    if op.name == NO_FRAMES:  # Python's own prompt has none, but neither has a script that py-spy cannot read
        has_script = not all(word.startswith("-") for word in process.command[1:])
        return not idle or (has_script and "-i" not in process.command)
    if file.startswith("<"):
        return op.phase == "other" and not idle
    return op.phase in ("other", "idle") and file in profile.unread_files


def _why_no_gpus(host: HostContext) -> str | None:
    """Return why GPUs cannot be read. A missing driver library means a host without any, unless a process uses one."""
    if not host.snapshot.gpus and any(each.on_gpu for each in host.snapshot.processes):
        nvml = host.snapshot.source("nvml")
        return (nvml and nvml.detail) or "The driver shows no GPU."
    return host.driver_failure
