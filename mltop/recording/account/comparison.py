"""What changed between two runs of a job."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from mltop.model.arithmetic import to_digits
from mltop.model.comparison import Change, Comparison
from mltop.model.profile import LIVE_WINDOW_S, PAUSES, PHASES
from mltop.model.run import Run
from mltop.model.shares import DEVICE_WAITS, MODEL
from mltop.model.units import plural
from mltop.recording.account.buckets import Bucket, grouped
from mltop.recording.account.change_summary import number, summarize
from mltop.recording.account.episodes import names_job
from mltop.recording.account.gaps import describe_gaps
from mltop.recording.account.hosts import describe_absences
from mltop.recording.account.job import JobAccount
from mltop.recording.account.significance import LEAST_SHARE, is_far_above, is_only_in_one, margin_of
from mltop.recording.account.steps import mean_step_s

_PARTS, _FEWEST_PARTS, _MOST_OPS = 12, 4, 30
_LEAST_TIME_PCT = 2  # of a step
_LEAST_STEPPING_PCT = 30
_UNEVEN = 1.5
# Each figure's kind and unit, and the change that is too small to matter.
FIGURES = {
    "gpu_memory_bytes": ("memory", "bytes", 64 * 2**20),
    "rss_bytes": ("memory", "bytes", 128 * 2**20),
    "util_pct": ("activity", "pct", 3),
    "sm_active_pct": ("activity", "pct", 3),
    "tensor_active_pct": ("activity", "pct", 3),
    "dram_active_pct": ("activity", "pct", 3),
    "rdma_tx_bytes_per_s": ("traffic", "bytes_per_s", 1e6),
    "rdma_rx_bytes_per_s": ("traffic", "bytes_per_s", 1e6),
    "nvlink_tx_bytes_per_s": ("traffic", "bytes_per_s", 1e6),
    "tcp_tx_bytes_per_s": ("traffic", "bytes_per_s", 1e6),
    "tcp_rx_bytes_per_s": ("traffic", "bytes_per_s", 1e6),
}
_WAITS = (*DEVICE_WAITS, "communication")


class _Side:
    """The compared job of one run, as a whole and cut into equal parts."""

    def __init__(self, letter: str, run: Run, account: JobAccount) -> None:
        self.letter, self.run, self.job = letter, run, run.jobs[0]
        self.whole, self.parts = account.buckets.total(), grouped(account.buckets.all, _PARTS)
        # The estimate is a usual step's, so it leaves out pauses that come only now and then.
        self._occasional = ["idle", *(each for each in PAUSES if (self.whole.mean(("in each step", each)) or 0) < 0.5)]
        self.step_s = self.job.step_s

    def step_ms(self, bucket: Bucket) -> float | None:
        step_s = mean_step_s(bucket)
        return 1000 * step_s if step_s and self.step_s else None

    def ms_per_step(self, bucket: Bucket, key: Hashable, phase: str) -> float | None:
        """Return a phase's or an op's time per step. An occasional pause is spread over all steps."""
        pct, step_ms = bucket.share_pct(key), self.step_ms(bucket) or 1000 * (self.step_s or 0)
        stepping_pct = self._stepping_pct(self.whole if phase in self._occasional else bucket)
        if pct is None or (
            stepping_pct < _LEAST_STEPPING_PCT and bucket is not self.whole and phase not in self._occasional
        ):
            return None
        return step_ms * pct / max(stepping_pct, 1)

    def unseen(self, unit: str) -> float:
        """Return how much a phase or an op would gain, in that unit, if all the unseen time had gone to it."""
        job = self.job
        if unit == "pct":
            return 100 * job.unseen_s / max(job.wall_s, 0.1)
        stepping_s = (job.wall_s - job.unseen_s) * max(self._stepping_pct(self.whole), 1) / 100
        return 1000 * (self.step_s or 0) * job.unseen_s / max(stepping_s, 0.1)

    def _stepping_pct(self, bucket: Bucket) -> float:
        return 100 - sum(bucket.share_pct(phase) or 0 for phase in self._occasional)

    @property
    def straggler(self) -> str | None:
        named = (each for each in self.run.findings if each.kind == "straggler" and names_job(each, self.job))
        return next((each.summary for each in named if each.pids and each.severity != "info"), None)

    def site(self, phase: str, op: str | None) -> str | None:
        slow = (each.site for each in self.run.findings if each.kind == "input_bound" and names_job(each, self.job))
        if (phase, op) == ("data", None) and (site := next(slow, None)):
            return site  # which can be a loader worker's
        return next((each.site for each in self.job.ops if each.phase == phase and op in (None, each.name)), None)


_Figure = Callable[[_Side, Bucket], float | None]


class _Pair(NamedTuple):
    before: _Side
    after: _Side

    @property
    def overlap(self) -> float:
        """The number of parts that share one estimate of the step time."""
        return max(1, *(LIVE_WINDOW_S / 2 * len(side.parts) / max(side.job.wall_s, 0.1) for side in self))

    def change(self, kind: str, name: str, unit: str, figure: _Figure, least: float) -> Change:
        before, after = (figure(side, side.whole) for side in self)
        known = Change(kind=kind, name=name, unit=unit, before=to_digits(before, 5), after=to_digits(after, 5))
        if before is None or after is None:
            return known
        first, second = ([value for each in side.parts if (value := figure(side, each)) is not None] for side in self)
        change, margin = after - before, margin_of(first, second, self.overlap if kind == "step" else 1)
        # What seems to have gone from one run may lie in its gaps.
        unseen = (self.after if change < 0 else self.before).unseen(unit) if kind in ("phase", "op") else 0
        margin = None if margin is None else margin + unseen
        clear, large = margin is not None and abs(change) > margin, abs(change) >= 3 * least + unseen
        lumpy = kind in ("phase", "op") and is_only_in_one(first, second)
        higher, lower = (second, first) if change > 0 else (first, second)
        shifted = unit == "ms_per_step" and is_far_above(higher, lower, self.overlap)
        if not clear and large and (lumpy or shifted):
            clear, margin = True, None
        return replace(
            known,
            change=to_digits(change, 5),
            change_pct=round(100 * change / before, 1) if before and abs(change) >= unseen else None,
            margin=to_digits(margin, 5),
            significant=clear and abs(change) >= max(LEAST_SHARE * before, least),
        )


def compare(before: Run, after: Run, accounts: tuple[JobAccount, JobAccount]) -> Comparison:
    """Return what changed between the first jobs of two runs."""
    pair = _Pair(_Side("A", before, accounts[0]), _Side("B", after, accounts[1]))
    units = {side.job.step_unit for side in pair} - {"unknown", None}
    per_step = all(side.step_s for side in pair) and len(units) < 2

    step = pair.change("step", "step_time", "ms_per_step", _Side.step_ms, 0)
    if not per_step:
        step = replace(step, change=None, change_pct=None, margin=None, significant=False)
    phases, ops = _times(pair, per_step=per_step)
    cause = _cause(phases, step, ranks=max(len(side.job.members) for side in pair))
    times = [*phases, *ops]
    if cause and not per_step and cause.name not in MODEL:  # the model's share then moves, though its work has not
        times = [replace(each, significant=False) if (each.phase or each.name) in MODEL else each for each in times]
    changes = (step, *times, *_figures(pair))
    uncompared = _uncompared(changes)
    summary = summarize(changes, cause, uncompared, gaps=any(side.job.unseen_s for side in pair))
    return Comparison(
        summary=" ".join([summary, *_remarks(pair)]),
        significant=any(each.significant for each in changes),
        uncompared=uncompared,
        cause=cause.name if cause else None,
        changes=changes,
        notes=tuple(_notes(pair, per_step=per_step)),
        before=before,
        after=after,
    )


def _times(pair: _Pair, *, per_step: bool) -> tuple[list[Change], list[Change]]:
    whole = max(1000 * (side.step_s or 0) for side in pair) if per_step else 100

    def change(key: Hashable, phase: str, op: str | None) -> Change:
        def figure(side: _Side, bucket: Bucket) -> float | None:
            return side.ms_per_step(bucket, key, phase) if per_step else bucket.share_pct(key)

        unit, least = "ms_per_step" if per_step else "pct", whole * _LEAST_TIME_PCT / 100
        found = pair.change("op" if op else "phase", op or phase, unit, figure, least)
        larger = pair.after if (found.after or 0) > (found.before or 0) else pair.before
        return replace(found, phase=phase if op else None, site=larger.site(phase, op))

    def largest(changes: Iterator[Change]) -> list[Change]:
        shown = (each for each in changes if max(each.before or 0, each.after or 0) >= whole / 200)
        return sorted(shown, key=lambda each: (-abs(each.change or 0), -(each.before or each.after or 0)))

    # By name and not by line, because an edit moves the lines.
    keys = {key for side in pair for key, _ in side.whole.seconds.most_common(100) if isinstance(key, tuple)}
    ops = largest(change(key, *key) for key in sorted(keys))
    return largest(change(phase, phase, None) for phase in PHASES), ops[:_MOST_OPS]


def _figures(pair: _Pair) -> Iterator[Change]:
    for name, (kind, unit, least) in FIGURES.items():
        found = pair.change(kind, name, unit, lambda _, bucket, name=name: bucket.mean(name), least)  # type: ignore[misc]
        if found.before or found.after:
            yield found


def _cause(phases: Sequence[Change], step: Change, ranks: int) -> Change | None:
    """Return the phase that best explains the change. Waits weigh less, since one rank's delay is the others' wait."""
    changed = [each for each in phases if each.significant and each.change]
    if step.significant:
        changed = [each for each in changed if (each.change or 0) * (step.change or 0) > 0] or changed

    def weight(each: Change) -> float:
        # Shares move together, so that without steps the model's work changes as much as what it competes with.
        usual = 1.5 * ranks if each.name not in (*MODEL, *_WAITS) else 0.5 if each.name in DEVICE_WAITS else 1
        return abs(each.change or 0) * usual

    return max(changed, key=weight, default=None)


def _uncompared(changes: Sequence[Change]) -> tuple[str, ...]:
    """Return the kinds of which nothing could be tested. Every job has steps, phases and ops, but not the others."""
    tested = {each.kind for each in changes if each.margin is not None or each.significant}
    kinds = dict.fromkeys(("step", "phase", "op", *(each.kind for each in changes)))
    return tuple(each for each in kinds if each not in tested)


def _remarks(pair: _Pair) -> Iterator[str]:
    """Yield sentences on what the means would hide: a straggler that only one run has, and gaps."""
    if bool(pair.before.straggler) != bool(pair.after.straggler):
        yield from (f"Only in {side.letter}: {side.straggler}" for side in pair if side.straggler)
    yield from (f"In {side.letter}, {describe_gaps(side.job)}" for side in pair if side.job.unseen_s)


def _notes(pair: _Pair, *, per_step: bool) -> Iterator[str]:
    for side in pair:
        letter, run = side.letter, side.run
        if len(run.jobs) > 1:
            yield f"{letter} holds {plural(len(run.jobs), 'job')}. The one that did most is compared."
        yield from (f"In {letter}, {each}" for each in describe_absences(run.hosts, reasons=False))
        if side.job.phases is None:
            yield f"{letter} has no stacks, so steps, phases and ops cannot be compared."
        elif side.step_s is None:
            yield f"The step time in {letter} is unknown, so phases and ops are shares of the time."
        steps = [step_ms for each in side.parts if (step_ms := side.step_ms(each))]
        if steps and max(steps) > _UNEVEN * min(steps):
            yield f"Within {letter}, the step time ranges from {number(min(steps))} to {number(max(steps))} ms."
        if len(side.parts) < _FEWEST_PARTS:
            yield f"{letter} is too short to tell how much it varies. Record 20 s or more."
    if not per_step and all(side.step_s for side in pair):
        yield "One run counts optimizer steps and the other microbatches, so phases and ops are shares of the time."
    before, after = (len({each.host for each in side.job.members}) for side in pair)
    if before != after:
        yield f"A's job was seen on {plural(before, 'host')}, and B's on {after}."
    if any(len(side.job.members) > 1 for side in pair):
        yield "Times are means over the ranks, and memory and traffic are sums."
