"""One host's part of the diagnosis: it keeps the history, runs the checks that need it, and reports facts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from mltop.diagnosis.candidate import Candidate, Result, Skipped
from mltop.diagnosis.checks import KINDS, communication_bound
from mltop.diagnosis.context import HostContext, LocalRanks
from mltop.diagnosis.debounce import Debouncer
from mltop.diagnosis.endings.exit import Exit
from mltop.diagnosis.endings.last_seen import LastSeen
from mltop.diagnosis.facts import GroupFacts, HostFacts, RankFacts
from mltop.diagnosis.hangs.report import pack_calls
from mltop.diagnosis.history import MetricHistory
from mltop.diagnosis.signals import collectives, idleness, progress
from mltop.diagnosis.signals.loading import explain_loading
from mltop.diagnosis.signals.stuck_ranks import LOCK_WAIT
from mltop.diagnosis.signals.waits import worker_wait
from mltop.diagnosis.unchecked import skipped_in_group, skipped_in_server, skipped_on_hardware, skipped_on_host
from mltop.model.ending import Exits
from mltop.model.flight_recorder import Arrivals
from mltop.model.gpu import BUSY_PCT
from mltop.model.log import LogDigest
from mltop.model.process import Process
from mltop.model.profile import Profile
from mltop.model.rank_groups import GroupKey
from mltop.model.shares import share
from mltop.model.snapshot import Snapshot

_LOCAL_CHECKS = [kind.check_local_ranks for kind in KINDS.values() if kind.check_local_ranks]
_SERVER_CHECKS = [kind.check_server for kind in KINDS.values() if kind.check_server]
_MOST_GROUPS_A_TICK, _LONGEST_ROTATION_TICKS, _ASLEEP_ROTATION_TICKS = 8, 5, 10
_NOTABLE_DATA_PCT = 5
_FRESH_TICKS, _REPEAT_TICKS = 3, 10

ArrivalsByPid = Mapping[int, Sequence[Arrivals]]


class HostChecker:
    def __init__(self, window_s: float, *, stream: bool, attached: bool, in_cluster: bool) -> None:
        self._window_s, self._attached, self._in_cluster = window_s, attached, in_cluster
        self._history = MetricHistory(window_s)
        self._debouncer = Debouncer() if stream else None
        self.exits = Exits()  # the latest reading
        self.last_seen = LastSeen(attached=attached)
        self._reported: object = None
        self._unchanged_ticks, self._has_exits = 0, False
        self._waiting_ids: set[str] = set()
        self._troubled: set[GroupKey] = set()
        self._tick = 0
        self._skipped: dict[GroupKey, list[Skipped]] = {}  # a group keeps these while it waits for its turn

    def note(self, snapshot: Snapshot) -> None:
        self._history.add(snapshot)
        self.last_seen.add(snapshot, self._history, self.exits)

    def check(self, snapshot: Snapshot, arrivals: ArrivalsByPid) -> HostFacts:
        """Return the facts about the snapshot that was last noted, or one that differs from it in figures only."""
        active_ids = self._debouncer.active_ids | self._waiting_ids if self._debouncer else ()
        settings = self._attached, self._in_cluster
        host = HostContext(
            snapshot, self._history, self._window_s, active_ids, *settings, arrivals, stream=bool(self._debouncer)
        )
        groups = host.groups_in_turn = self._groups_in_turn(host.groups) if self._debouncer else host.groups
        results = [*skipped_on_hardware(host), *_check_host(host)]
        skipped_last = _skipped_in(results)
        self._skipped = {group.key: self._skipped.get(group.key, []) for group in host.groups}
        for group in groups:
            checks = (*_SERVER_CHECKS, skipped_in_server) if group.is_server else (skipped_in_group, *_LOCAL_CHECKS)
            of_group = [each for check in checks for each in check(group)]
            self._skipped[group.key] = _skipped_in(of_group)
            results += of_group
        exits, logs = self._exits_to_report()
        skipped = (*skipped_on_host(host, has_exits=self._has_exits), *chain(*self._skipped.values()), *skipped_last)

        # Without facts, a server gets no job checks.
        facts = {group.key: _gather_facts(group) for group in groups if not group.is_server}
        detected = [each for each in results if isinstance(each, Candidate)]
        shown = self._debouncer.update(detected, self._history.now) if self._debouncer else detected
        self._troubled = {key for each in (*detected, *shown) for key in each.groups}
        self._troubled.update(key for key, each in facts.items() if _may_hang(each))
        # A job check turns these waits into a finding, so they need the same hysteresis as one.
        self._waiting_ids = {f"{communication_bound.KIND.name}:{key}" for key, each in facts.items() if each.quiet_wait}
        return HostFacts(snapshot.time, tuple(facts.values()), tuple(shown), skipped, exits, logs)

    def _groups_in_turn(self, groups: Sequence[LocalRanks]) -> list[LocalRanks]:
        """Return the groups to check in this tick. On a crowded host, quiet lone processes are checked in rotation."""
        period = min(math.ceil(len(groups) / _MOST_GROUPS_A_TICK), _LONGEST_ROTATION_TICKS)
        self._tick += 1

        def can_wait(group: LocalRanks) -> bool:
            first = group.processes[0]
            # What is wrong with one that sleeps stays so until it wakes.
            ticks = _ASLEEP_ROTATION_TICKS if first.cpu_pct == 0 and first.state == "sleeping" else period
            is_quiet = (
                (self._tick + first.pid) % ticks and group.key in self._skipped and group.key not in self._troubled
            )
            return bool(is_quiet) and not group.distributed and not (first.profile and group.sampled)

        return [each for each in groups if period == 1 or not can_wait(each)]

    def _exits_to_report(self) -> tuple[tuple[Exit, ...], tuple[LogDigest, ...]]:
        """Return the exits and their logs while they are news, and again now and then: a hub can miss a report."""
        current = self.last_seen.join(self.exits), self.exits.logs
        self._unchanged_ticks = self._unchanged_ticks + 1 if current == self._reported else 0
        self._reported, self._has_exits = current, self._has_exits or any(each.reading.time for each in current[0])
        is_due = self._unchanged_ticks < _FRESH_TICKS or self._unchanged_ticks % _REPEAT_TICKS == 0
        return current if is_due or not self._in_cluster else ((), ())


def _check_host(host: HostContext) -> Iterator[Result]:
    """Yield the results of the host checks, without what the kinds that are about training say of servers."""
    servers = {each.key for each in host.groups if each.is_server}
    for kind in KINDS.values():
        for result in kind.check_host(host) if kind.check_host else ():
            named = result.groups if isinstance(result, Candidate) else tuple(filter(None, [result.group]))
            if not (servers and kind.is_about_training and servers.issuperset(named or (e.key for e in host.groups))):
                yield result


def _skipped_in(results: Sequence[Result]) -> list[Skipped]:
    return [each for each in results if isinstance(each, Skipped)]


def _may_hang(group: GroupFacts) -> bool:
    return any(each.was_stopped or (group.still_s and each.gpu_util_now_pct >= BUSY_PCT) for each in group.ranks)


def _gather_facts(group: LocalRanks) -> GroupFacts:
    stopped_s = min(progress.SHORTEST_STANDSTILL_S, group.host.window_s / 2)
    running = [each for each in group.processes if progress.stopped_for_s(group, each) < stopped_s]
    still_s = progress.standstill_s(group, running) if running else None
    profiles = {process.pid: profile for process, profile in group.sampled}
    return GroupFacts(
        ranks=tuple(_rank_facts(group, each, profiles.get(each.pid), still_s) for each in group.processes),
        watched_s=group.watched_s,
        interval_s=group.host.history.interval_s,
        is_pipeline=group.is_pipeline,
        serves=idleness.serves(group),
        missing_ranks=group.missing_ranks,
        unwatched_count=group.unwatched_count,
        still_s=still_s,
        still_evidence=tuple(progress.standstill_evidence(group, running, still_s)) if still_s else (),
        last_calls=pack_calls(group.processes) if group.distributed else None,
        quiet_wait=communication_bound.find_quiet_wait(group),
    )


def _rank_facts(group: LocalRanks, process: Process, profile: Profile | None, still_s: float | None) -> RankFacts:
    series, traits, window_s = group.series(process), group.traits(process), group.host.window_s
    gpu_now = group.gpu_usage(process, progress.SHORTEST_STALL_S - progress.SETTLING_S) if still_s else None
    has_peers, main_thread = group.distributed, process.main_thread
    loads = has_peers and profile and share(profile, "data") >= _NOTABLE_DATA_PCT
    run, now = group.run(process), group.host.history.now
    return RankFacts(
        pid=process.pid,
        sampled=profile is not None,
        gpu=group.gpu_usage(process),
        cpu_pct=group.mean(process, "cpu_pct"),
        trains=traits.trains,
        step_s=traits.step_s,
        has_nccl=process.nccl is not None,
        in_nccl_group=any(thread.name.startswith("pt_nccl") for thread in process.threads or ()),
        peer_wait_pct=sum(op.pct for op in profile.ops if collectives.is_peer_wait(op)) if profile else 0,
        backward_wait_pct=collectives.backward_wait_pct(group, process, profile) if has_peers and profile else 0,
        loading=explain_loading(group, process, profile) if profile and loads else None,
        runnable_pct=collectives.runnable_pct(group, process) if has_peers else None,
        arrivals=tuple(group.host.arrivals.get(process.pid, ())),
        like=group.like_group(process) if group.is_pipeline else None,
        asleep_pct=series.mean(lambda each: _asleep_pct(each.waits_in), window_s) if has_peers else None,
        stepped_s=None if run.counter.moved_at is None else round(group.stepped_s(process), 2),
        knows_pace=run.pace.can_compare,
        slowdown=run.pace.slowdown(now),
        not_finite=run.losses.not_finite(now, run.counter) if process.progress else None,
        was_stopped=any(each.stopped for each in series.last(window_s)),
        stopped_s=progress.stopped_for_s(group, process),
        moving=has_peers and not still_s and not progress.standstill_s(group, [process]),
        gpu_util_now_pct=(gpu_now and gpu_now.util_pct) or 0,
        gpu_work_unknown=bool(still_s and progress.gpu_work_unknown(group, process, still_s)),
        waits_by_choice=bool(still_s) and idleness.waits_by_choice(group, process),
        retries=progress.find_retries(process) if still_s else None,
        computes_in_place=bool(still_s) and progress.computes_in_place(group, process),
        loop=progress.loop_of(process) if still_s else None,
        helper_ops=progress.helper_ops(group, process) if still_s else (),
        worker_op=progress.worker_op(process) if still_s else None,
        worker_wait=worker_wait(process) if still_s else None,
        waits_in=main_thread.waits_in if main_thread else None,
    )


def _asleep_pct(waits_in: str | None) -> float | None:
    return None if waits_in is None else 100 * bool(waits_in and LOCK_WAIT not in waits_in)
