"""The account of one job."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import timedelta
from itertools import dropwhile
from typing import Any

from mltop.analysis.exits import EXITED
from mltop.analysis.findings.shares import PAUSES, share
from mltop.analysis.rates import mean, total
from mltop.analysis.run.buckets import Bucket, Buckets
from mltop.analysis.run.budget import Budget
from mltop.analysis.run.spent import Place, time_spent
from mltop.model.finding import Finding
from mltop.model.gpu import Gpu
from mltop.model.process import Process, ProcessKey
from mltop.model.profile import PHASES, Op, Profile
from mltop.model.run import JobRun, Member
from mltop.model.snapshot import Snapshot

_MOST_PLACES, _MOST_OPS, _MOST_MEMBERS, _BUCKETS = 4000, 100, 1024, 240
_STANDSTILLS = ("stalled", "rank_lost")
_STANDING_S, _STEP_COVERAGE = 3, 0.6


class JobAccount:
    """`buckets` has figures by the names in `_figures`, and seconds by phase and by (phase, op)."""

    def __init__(self, key: str, first: Process) -> None:
        self.key, self._command = key, first.command
        self.buckets = Buckets(_BUCKETS)
        self.places: Counter[Any] = Counter()  # seconds by Place
        self.wall_s = self.worked_s = self._gpu_s = self._lead_s = 0.0
        self._energy_j: float | None = None
        self._budget, self._step_units = Budget(), Counter[str]()
        self._members: dict[ProcessKey, tuple[Member, Bucket]] = {}
        self._codes: dict[str, str] = {}
        self._last: Process | None = None
        self._exited = False

    def add(self, snapshot: Snapshot, members: Sequence[Process]) -> None:
        interval_s, bucket = snapshot.interval_s, self.buckets.next(snapshot.time)
        answering = {gpu.index: gpu for gpu in snapshot.gpus if gpu.state == "ok"}
        ranks = []
        for process in members:
            own = [answering[index] for index in {use.index for use in process.gpus} if index in answering]
            ranks.append((process, self._add_member(snapshot, process, own, bucket), mean(gpu.util_pct for gpu in own)))
        indices = {use.index for each in members for use in each.gpus}
        gpus = [answering[index] for index in indices if index in answering]
        bucket.add_figures(_figures(snapshot, members, gpus), interval_s)
        self._budget.add(ranks, interval_s, _stalled_s(snapshot, members))
        self._note_place(members)
        self._lead_s = self._lead_s if self.wall_s else interval_s
        self.wall_s += interval_s
        self._gpu_s += interval_s * len(indices)
        busy_pct = sum(gpu.util_pct or 0 for gpu in gpus) + min(sum(each.cpu_pct or 0 for each in members), 100) / 10
        self.worked_s += interval_s * (busy_pct / 100 + 0.01 * len(indices))
        if (power_w := total(gpu.power_w for gpu in gpus)) is not None:
            self._energy_j = (self._energy_j or 0) + power_w * interval_s
        if len(self.places) > 2 * _MOST_PLACES:
            self._coarsen()

    def result(self) -> JobRun:
        whole, last = self.buckets.total(), self._last.profile if self._last else None
        timed = self._is_timed()
        members = (_describe(*each, timed=timed) for each in self._members.values())
        return JobRun(
            id=self.key,
            command=self._command,
            start=whole.start - timedelta(seconds=self._lead_s),
            end=whole.end,
            exited=self._exited,
            last_op=last.current_op if last else None,
            last_op_s=last.unchanged_s if last else None,
            wall_s=round(self.wall_s, 2),
            budget=self._budget.percentages(),
            gpu_hours=round(self._gpu_s / 3600, 5),
            energy_wh=None if self._energy_j is None else round(self._energy_j / 3600, 3),
            step_s=_rounded(whole.mean("step_s")) if timed else None,
            step_unit=next((unit for unit, _ in self._step_units.most_common(1)), None),
            phases=_phases(whole),
            ops=self._ops(),
            members=tuple(sorted(members, key=lambda each: (each.rank or 0, each.pid))),
        )

    def _add_member(self, snapshot: Snapshot, process: Process, gpus: list[Gpu], bucket: Bucket) -> dict[str, float]:
        phases: defaultdict[str, float] = defaultdict(float)
        ops: defaultdict[tuple[str, str], float] = defaultdict(float)
        for place, seconds in time_spent(process, snapshot.interval_s):
            self.places[place] += seconds  # type: ignore[assignment]
            phases[place.phase] += seconds
            ops[place.phase, place.op] += seconds
        sampled_s = sum(phases.values())
        bucket.add_seconds(phases, sampled_s)
        bucket.add_seconds(ops, 0)
        self.worked_s += (sampled_s - phases.get("idle", 0) - phases.get("other", 0)) / 10
        if profile := process.profile:
            if profile.step_unit in ("optimizer", "microbatch", "unknown"):
                self._step_units[profile.step_unit] += 1
            if not snapshot.details_age_s and len(self._codes) < _MOST_PLACES:
                self._codes |= {op.site: op.code for op in profile.ops if op.site and op.code}
        if process.key in self._members or len(self._members) < _MOST_MEMBERS:
            known, own = self._members.get(process.key) or (None, Bucket(snapshot.time))
            indices = sorted({*(known.gpus if known else ()), *(use.index for use in process.gpus)})
            self._members[process.key] = Member(pid=process.pid, rank=process.rank, gpus=tuple(indices)), own
            own.add_seconds(phases, sampled_s)
            figures = {"step_s": profile.step_s if profile else None, "cpu_pct": process.cpu_pct}
            own.add_figures(figures | _activity(gpus), snapshot.interval_s)
        return phases

    def _is_timed(self) -> bool:
        """Estimates take a few steps to come. Some that come and go do not stand for the run."""
        known = [part for each in self.buckets.all if (part := each.mean("step_known")) is not None]
        later = list(dropwhile(lambda part: not part, known))
        return sum(later) >= max(_STEP_COVERAGE * len(later), len(known) / 4)

    def _note_place(self, members: Sequence[Process]) -> None:
        """The first rank to exit tells why the others did. One that has been replaced since does not."""
        exited = [each for each in members if each.state == EXITED]
        self._exited = len(exited) == len(members)
        known = self._last
        if known and known.state == EXITED and all(each.rank != known.rank for each in members):
            return
        self._last = next((each for each in (*exited, *members) if each.profile), known)

    def _coarsen(self) -> None:
        """Small stacks lose their frames, and keep their time."""
        kept: Counter[Any] = Counter(dict(self.places.most_common(_MOST_PLACES)))
        for place, seconds in self.places.most_common()[_MOST_PLACES:]:
            kept[Place(place.phase if place.phase in PHASES else "other", "(other stacks)", ())] += seconds
        self.places = kept

    def _ops(self) -> tuple[Op, ...]:
        seconds: Counter[tuple[str, str, str | None]] = Counter()
        for place, time in self.places.items():
            seconds[place.phase, place.op, place.site] += time
        whole_s = seconds.total()
        return tuple(
            Op(name=op, phase=phase, pct=pct, site=site, code=self._codes.get(site or ""), source="run")
            for (phase, op, site), time in seconds.most_common(_MOST_OPS)
            if (pct := round(100 * time / whole_s, 2))
        )


def _figures(snapshot: Snapshot, members: Sequence[Process], gpus: Sequence[Gpu]) -> dict[Any, float | None]:
    family = [each for process in members for each in (process, *process.workers)]
    profiles = [each.profile for each in members if each.profile and each.profile.step_s]
    job = next((job for job in snapshot.jobs if members[0].pid in job.pids), None)
    return {
        **_activity(gpus),
        **{("in each step", phase): mean(_is_in_each_step(each, phase) for each in profiles) for phase in PAUSES},
        "step_s": sum(each.step_s or 0 for each in profiles) / len(profiles) if profiles else None,
        "step_known": 1 if profiles else None if all(map(_pauses, members)) else 0,
        "tensor_active_pct": mean(gpu.tensor_active_pct for gpu in gpus),
        "dram_active_pct": mean(gpu.dram_active_pct for gpu in gpus),
        "gpu_memory_bytes": total(use.memory_bytes for each in members for use in each.gpus),
        "rss_bytes": total(each.rss_bytes for each in family),
        "rdma_tx_bytes_per_s": job.rdma_tx_bytes_per_s if job else None,
        "rdma_rx_bytes_per_s": job.rdma_rx_bytes_per_s if job else None,
        "nvlink_tx_bytes_per_s": total(gpu.nvlink_tx_bytes_per_s for gpu in gpus),
        "tcp_tx_bytes_per_s": total(each.tcp_tx_bytes_per_s for each in family),
        "tcp_rx_bytes_per_s": total(each.tcp_rx_bytes_per_s for each in family),
    }


def _activity(gpus: Sequence[Gpu]) -> dict[str, float | None]:
    return {"util_pct": mean(gpu.util_pct for gpu in gpus), "sm_active_pct": mean(gpu.sm_active_pct for gpu in gpus)}


def _pauses(process: Process) -> bool:
    profile = process.profile
    return profile is None or profile.unchanged_s >= _STANDING_S or share(profile, "idle", *PAUSES) >= 50


def _is_in_each_step(profile: Profile, phase: str) -> bool:
    again = profile.recurring.get(phase)
    if phase == "evaluation" or again is None:
        return False
    return again.visits * (profile.step_s or 0) >= 0.7 * again.window_s


def _stalled_s(snapshot: Snapshot, members: Sequence[Process]) -> float | None:
    pids = {each.pid for each in members}
    standing = [each.profile.unchanged_s for each in members if each.profile and each.profile_state == "ok"]
    bereft = any(job.missing_ranks and not pids.isdisjoint(job.pids) for job in snapshot.jobs)

    def stops_it(finding: Finding) -> bool:
        if finding.severity == "info":
            return False
        if finding.kind in _STANDSTILLS:
            return not pids.isdisjoint(finding.pids) or (bereft and not finding.pids)
        # A fault of the hardware takes the place of the stall that it explains.
        fatal = finding.severity == "critical" and not pids.isdisjoint(finding.pids)
        return bool(standing and (finding.symptoms or fatal)) and finding.kind in ("gpu_fault", "link_down")

    found = next(filter(stops_it, snapshot.findings), None)
    if found is None or min(standing, default=_STANDING_S) < _STANDING_S:
        return None
    return min(standing, default=(snapshot.time - found.since).total_seconds())


def _describe(member: Member, bucket: Bucket, *, timed: bool) -> Member:
    figures = {name: _rounded(bucket.mean(name)) for name in ("step_s", "cpu_pct", "util_pct", "sm_active_pct")}
    figures |= {} if timed else {"step_s": None}
    return Member(pid=member.pid, rank=member.rank, gpus=member.gpus, phases=_phases(bucket), **figures)


def _phases(bucket: Bucket) -> dict[str, float] | None:
    return {phase: round(bucket.share_pct(phase) or 0, 1) for phase in PHASES} if bucket.sampled_s else None


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")
