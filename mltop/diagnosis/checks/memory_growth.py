"""Memory, descriptors or threads that keep growing: by how much a step, when they run out, and what holds them."""

import functools
import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import mean
from typing import NamedTuple

from mltop.diagnosis.candidate import Candidate, Result, Skipped, figure, make_candidate
from mltop.diagnosis.context import HostContext, LocalRanks
from mltop.diagnosis.history import MEMORY_STEP_S, MemoryKey
from mltop.diagnosis.kind import Kind, Need
from mltop.diagnosis.series import Series
from mltop.diagnosis.signals.recurring_phase import LEAST_PCT
from mltop.diagnosis.words import LONG_WATCH, LONG_WATCH_S, capital, name
from mltop.model.arithmetic import to_digits
from mltop.model.process import Process
from mltop.model.shares import share
from mltop.model.units import GIB, duration, short_site, size

# A fast leak shows in the short spans, a slow one in the first long one, and one in each epoch in the last.
_SHORT_SPANS_S, _SPANS_S = (10, 30), (LONG_WATCH_S, 600, 3600)
_PARTS, _SHORT_PARTS, _PARTS_WITH_SUSPECT = 6, 5, 3
_LEAST_RISE_SHARE, _LEAST_SHORT_RISE_SHARE = 0.1, 0.3  # of the mean rise, in each part
_LEAST_BYTES, _LEAST_HOST_BYTES, _LEAST_COUNT = 32 * 2**20, GIB, 32
_SHORT_LEAST_SHARE, _SUSPECT_LEAST_SHARE = 1 / 4, 1 / 16  # of those, in a short span
_WARNING_S, _CRITICAL_S = 24 * 3600, 600
_HARMLESS_SHARE = 0.25  # of what is left, if the growth stops by itself
_WORKER_WARM_UP_S = 60  # a new worker's heap grows by a batch in each step, until malloc reuses the gaps
_FIRST_SAMPLES_S = _FEWEST_STEPS = 3
_SLOW_LEAK = LONG_WATCH.replace("It", "A slow leak", 1)
_GRAPH = "Keep .item() or .detach() instead, and evaluate under torch.no_grad()."
_OUTLIVES = "Look for a list, cache or queue that grows, or a tensor kept with its graph, as by `total += loss`."
# What grows, and the advice. A GPU goes by its index.
_RESOURCES: dict[int | str | None, tuple[str, str]] = {
    None: ("host memory", f"{_OUTLIVES} `memray attach` finds it."),
    "gpu": ("GPU memory", _OUTLIVES),
    "workers": (
        "memory of the loader workers",
        "A worker copies each page of the dataset's Python lists and dicts that it reads, until it has them all. "
        "Keep them in numpy arrays or tensors. Or the dataset keeps what it loads, in each worker.",
    ),
    "shared": ("shared memory", "A batch from a loader worker stays in /dev/shm while it is kept. Keep a .clone()."),
    "files": (
        "number of open files",
        "Close what a step opens. A tensor from a loader worker holds one too while it is kept: keep a .clone().",
    ),
    "threads": ("number of threads", "Start pools, writers and timers once, and not in each step."),
}
_HOST_USE = "This host's memory use"
_COUNTED = ("files", "threads")
_UNOWNED_ADVICE = "No watched process accounts for it. Look at other processes, and at /dev/shm."


class _Growth(NamedTuple):
    per_s: float
    span_s: float
    used: int
    short: bool = False


class _Leak(NamedTuple):
    process: Process | None
    resource: int | str | None
    growth: _Growth
    left: int | None

    @property
    def left_s(self) -> float:
        return math.inf if self.left is None else self.left / self.growth.per_s


def check(host: HostContext) -> Iterator[Result]:
    watched_s = host.history.now - min((run.memory_since for run in host.history.runs.values()), default=0)
    if host.groups and watched_s < LONG_WATCH_S - 2 * MEMORY_STEP_S:
        yield Skipped((KIND.name,), _SLOW_LEAK)
    series, found_on_host = host.history.memory.get((None, None)), False
    growth = series.cached(_LONG_GROWTHS[_LEAST_HOST_BYTES]) if series else None
    for group in host.groups if growth else host.groups_in_turn:  # any of them may account for the host's
        if not (leaks := [leak for each in group.processes for leak in _find_leaks(host, each)]):
            continue
        if on_gpus := [each for each in leaks if isinstance(each.resource, int)]:
            yield _report(host, group, sorted(on_gpus, key=lambda each: each.left_s))
        if others := [each for each in leaks if each not in on_gpus]:
            first, found_on_host = min(others, key=lambda each: each.left_s), True
            alike = [first, *(each for each in others if each.resource == first.resource and each != first)]
            threads = (each for each in others if (each.process, each.resource) == (first.process, "threads"))
            yield _report(host, group, alike, next(threads, None) if first.resource is None else None)
    if growth and not found_on_host:
        yield _report(host, None, [_Leak(None, None, growth, _left(host, None, None))])


def _find_leaks(host: HostContext, process: Process) -> list[_Leak]:
    details = ("workers", "shared", *_COUNTED) if (process.key, "workers") in host.history.recent_memory else ()
    resources = (*(use.index for use in process.gpus), None, *details)
    if not (growths := {each: growth for each in resources if (growth := _find_growth(host, process, each))}):
        return []
    if {None, "workers"} <= growths.keys():  # the first includes the second
        del growths[None if 2 * growths["workers"].per_s > growths[None].per_s else "workers"]
    # Reading a dataset that is in shared memory already takes none.
    if "shared" in growths and 2 * _rate(host, (None, "shared"), growths["shared"]) < growths["shared"].per_s:
        del growths["shared"]
    return [_Leak(process, each, growth, _left(host, process, each)) for each, growth in growths.items()]


def _left(host: HostContext, process: Process | None, resource: int | str | None) -> int | None:
    machine, own_left = host.snapshot.host, process.memory_left_bytes if process else None
    pairs = [(machine.memory_total_bytes, machine.memory_used_bytes), (own_left, 0)]
    if isinstance(resource, int):
        pairs = [(gpu.memory_total_bytes, gpu.memory_used_bytes)] if (gpu := host.gpus.get(resource)) else []
    elif resource == "shared":
        pairs.append((machine.shm_total_bytes, machine.shm_used_bytes))
    elif process and resource in _COUNTED:
        pairs = [(process.open_files_limit, process.open_files)] if resource == "files" else []
    return min((max(total - used, 0) for total, used in pairs if total is not None and used is not None), default=None)


def _find_growth(host: HostContext, process: Process, resource: int | str | None) -> _Growth | None:
    history, key = host.history, (process.key, resource)
    least = _LEAST_COUNT if resource in _COUNTED else _LEAST_BYTES
    if (series := history.memory.get(key)) and (growth := series.cached(_LONG_GROWTHS[least])):
        return growth
    compiles = resource is None and process.profile and share(process.profile, "compile") >= LEAST_PCT["compile"]
    if compiles or not (recent := history.recent_memory.get(key)):  # compiled code is kept, but only up to a limit
        return None
    oldest, newest = recent.ends
    if newest <= oldest or not recent.spacing_s:
        return None
    values, spacing_s = recent.last(recent.span_s + 1)[::-1], recent.spacing_s
    # A GPU's allocator grows in blocks, so some parts see no rise. A suspect makes up for fewer and longer ones.
    parts = _PARTS_WITH_SUSPECT if isinstance(resource, int) and _keeps_graph(process) else _SHORT_PARTS
    least = round(least * (_SUSPECT_LEAST_SHARE if _keeps_graph(process) and resource is None else _SHORT_LEAST_SHARE))
    for span_s in _SHORT_SPANS_S:
        count = max(round(span_s / spacing_s / parts), 2) * parts
        window, earlier = values[-count:], values[: -count // 2 - 1]
        began_at = history.now - count * spacing_s + _FIRST_SAMPLES_S
        if len(values) < count or history.runs[process.key].without_model_at > began_at:
            continue
        growth = _steady_growth(window, spacing_s, parts, least, _LEAST_SHORT_RISE_SHARE)
        # Neither a step's peaks, nor the rise of a sawtooth, nor the tail of a warm-up.
        if growth and min(window[-2:]) > max(earlier) and 2 * growth.per_s * recent.span_s > values[-1] - values[0]:
            growth = growth._replace(short=True)
            if not _is_within_a_step(host, process, growth):
                return growth
    return None


def _is_within_a_step(host: HostContext, process: Process, growth: _Growth) -> bool:
    """Return whether the growth may be the activations of one long step."""
    steps = (process.key, "steps")
    is_excused = steps in host.history.recent_memory and not (_keeps_graph(process) or _frees_soon(process))
    return is_excused and _rate(host, steps, growth) * growth.span_s < _FEWEST_STEPS


def _long_growth(series: Series[int], least: int) -> _Growth | None:
    if series.span_s < LONG_WATCH_S - 2 * MEMORY_STEP_S:
        return None
    windows = (series.last(span_s)[::-1] for span_s in dict.fromkeys(min(each, series.span_s) for each in _SPANS_S))
    growths = (_steady_growth(each, series.spacing_s, _PARTS, least, _LEAST_RISE_SHARE) for each in windows)
    return next(filter(None, growths), None)


# `Series.cached` knows a function by its identity.
_LONG_GROWTHS = {
    least: functools.partial(_long_growth, least=least) for least in (_LEAST_BYTES, _LEAST_COUNT, _LEAST_HOST_BYTES)
}


def _steady_growth(values: list[int], spacing_s: float, parts: int, least: int, least_share: float) -> _Growth | None:
    """Return the growth of each part's minimum, since a step's peaks come and go. Warm-up slows down, unlike a leak."""
    if len(values) < parts:
        return None
    edges = [round(len(values) * part / parts) for part in range(parts + 1)]
    minima = [min(values[start:end]) for start, end in pairwise(edges)]
    rises, grown = [after - before for before, after in pairwise(minima)], minima[-1] - minima[0]
    usual, span_s = grown / len(rises), len(values) * spacing_s
    levels_off = rises[-1] + rises[-2] < usual or values[-1] <= minima[-2]
    if grown < least or min(rises) < least_share * usual or levels_off:
        return None
    return _Growth(mean(rises[-4:]) / (span_s / parts), span_s, values[-1])


def _rate(host: HostContext, key: MemoryKey, during: _Growth) -> float:
    """Return by how much another figure rose in a second, during that growth. It is 0 if that is unknown."""
    series = (host.history.recent_memory if during.short else host.history.memory).get(key)
    if not series or len(values := series.last(during.span_s)) < 2:
        return 0
    return max(values[0] - values[-1], 0) / ((len(values) - 1) * series.spacing_s)


def _keeps_graph(process: Process | None) -> bool:
    return bool(process and process.accumulator and process.accumulator.holds_graph)


def _is_trimmed(process: Process) -> bool:
    return bool(process.accumulator and process.accumulator.is_trimmed)


def _find_end(host: HostContext, leak: _Leak) -> tuple[float, str]:
    """Return in how many seconds the growth should stop by itself, and why. That is infinite if nothing says so."""
    ends, growth = [(math.inf, "")], leak.growth
    if not (process := leak.process):
        return ends[0]
    if process.progress and process.progress.eta_s is not None:
        ends.append((process.progress.eta_s, f"at its last step, {process.progress.total_steps:,}"))
    kept, items_per_s = process.accumulator, _rate(host, (process.key, "items"), growth)
    if kept and kept.capacity and kept.length and kept.length <= kept.capacity and items_per_s:
        ends.append(((kept.capacity - kept.length) / items_per_s, f"at {kept.capacity:,} items"))
    fills = 4 * _rate(host, (process.key, "allocated"), growth) < growth.per_s  # as in a buffer from `np.zeros`
    if fills and growth.short and leak.resource is None and process.allocated_bytes and not _keeps_graph(process):
        untouched = process.allocated_bytes - (process.anonymous_bytes or 0)
        ends.append((untouched / growth.per_s, "once it has filled what it has allocated"))
    if leak.resource == "workers" and 4 * _rate(host, (process.key, None), growth) < growth.per_s:  # they only copy
        shared = sum(
            each.anonymous_bytes - each.private_bytes
            for each in process.workers
            if each.anonymous_bytes and each.private_bytes
        )
        ends.append((max(shared, 0) / growth.per_s, "once they have copied all of their parent's pages"))
    return min(ends)


def _severity(host: HostContext, leak: _Leak, end_s: float) -> str:
    process, left_s = leak.process, leak.left_s
    if left_s < min(_CRITICAL_S, _PARTS * leak.growth.span_s, end_s):
        return "critical"
    if process and leak.growth.short and _keeps_graph(process) and leak.resource != "workers":
        end_s = math.inf  # it is a mistake, whether or not this run lasts long enough to die of it
    elif process and leak.growth.short and leak.resource in (None, "workers") and _has_new_workers(host, process):
        end_s = min(end_s, _WORKER_WARM_UP_S)  # its host memory includes theirs
    elif process and leak.growth.short and (_frees_soon(process) or _is_trimmed(process)):
        end_s = min(end_s, _CRITICAL_S)
    return "warning" if left_s < min(end_s / _HARMLESS_SHARE, _WARNING_S) else "info"


def _has_new_workers(host: HostContext, process: Process) -> bool:
    ages_s = ((host.snapshot.time - each.start_time).total_seconds() for each in process.workers)
    return max(ages_s, default=math.inf) < _WORKER_WARM_UP_S


def _frees_soon(process: Process) -> bool:
    """Return whether it evaluates or generates. Predictions and a KV cache grow only until that ends."""
    if not (profile := process.profile):
        return False
    return share(profile, "evaluation", "rollout") > 50 or any("generate" in each.name for each in profile.frames)


def _report(host: HostContext, group: LocalRanks | None, leaks: list[_Leak], threads: _Leak | None = None) -> Candidate:
    """Return a candidate that names all these processes and GPUs, with the figures of the first."""
    process, resource, growth, left = leak = leaks[0]
    causes = list({each.process.pid: each.process for each in leaks if each.process}.values())
    gpus = sorted({each.resource for each in leaks if isinstance(each.resource, int)})
    if not gpus and resource not in _COUNTED:  # they all draw on the same
        growth = growth._replace(per_s=sum(each.growth.per_s for each in leaks))
        leak = leak._replace(growth=growth)
    what, advice = _RESOURCES["gpu" if gpus else resource]
    amount, unit = ("{:.3g}".format, "count") if resource in _COUNTED else (size, "bytes")
    steps_per_s = process and _rate(host, (process.key, "steps"), growth)
    step = process.progress.step if steps_per_s and process and process.progress else None
    if process and process.profile and not steps_per_s:
        steps_per_s = process.profile.steps_per_s
    per_step = growth.per_s / steps_per_s if steps_per_s else None
    left_s, (end_s, end) = None if left is None else leak.left_s, _find_end(host, leaks[0])
    last_step = None if step is None or left is None or not per_step else to_digits(step + left / per_step, 2)

    summary = f"{capital(f'the {what} of {name(causes)}') if causes else _HOST_USE} has grown by "
    summary += f"{'~' * (step is None)}{amount(per_step)} a step, " if per_step else ""
    summary += f"{amount(60 * growth.per_s)} a minute, for {duration(growth.span_s)}."
    if left_s is not None and end_s < left_s:
        summary += f" It should stop {end}, after {amount(end_s * growth.per_s)} of the {amount(left or 0)} left."
    elif left_s is not None:
        summary += f" At this rate it runs out in about {duration(max(left_s, 10))}"
        summary += (
            f"{f', near step {last_step:,.0f}' if last_step else ''}{f', before it would stop {end}' if end else ''}."
        )
    kept = process.accumulator if process and resource not in ("workers", "threads") else None
    if kept and kept.site:
        grows = f"adds to a {kept.kind} that has {kept.length:,} items" if kept.length else "sums into a tensor"
        grows += ", with each step's autograd graph" * kept.holds_graph
        summary += f" The suspect is {short_site(kept.site)}, which {grows}."
        if resource is None or gpus:
            advice = _GRAPH if kept.holds_graph else "Keep less there, or empty it, unless it is meant to fill up."
    elif threads:
        summary += f" Its threads grow too, by {60 * threads.growth.per_s:.0f} a minute."
        advice = f"A thread that never ends keeps all that it refers to. {_RESOURCES['threads'][1]}"
    evidence = [
        *figure("growth", None if resource in _COUNTED else growth.per_s, "bytes_per_s"),
        *figure("growth in a step", per_step, unit),
        *figure("in use", growth.used, unit),
        *figure("left", left, unit),
        *figure("time until it runs out", left_s, "s"),
        *figure("step at which it runs out", last_step, "count"),
    ]
    return make_candidate(
        KIND,
        f"{group.key if group else ''}/{'gpu' if gpus else 'host'}",
        host.snapshot,
        _severity(host, leak, end_s) if group or not host.attached else "info",
        summary,
        advice if group else _UNOWNED_ADVICE,
        evidence,
        seen_s=growth.span_s,
        causes=causes,
        op=kept,
        groups=[group.key] if group else (),
        gpus=tuple(gpus),
    )


KIND = Kind(
    name="memory_growth",
    order=58,
    when="GPU, host or shared memory, open files or threads have [kept rising](#leaks): for 10 s while the model runs, "
    f"or else for 2 minutes. It is a `warning` if they run out within {_WARNING_S // 3600} hours, unless the growth "
    "stops well before.",
    cure="Find what outlives its step.",
    needs=(Need.JOB,),
    check_host=check,
)
