"""`memory_growth`."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from mltop.diagnosis.device import figure
from mltop.diagnosis.past import MEMORY_STEP_S
from mltop.diagnosis.series import Series
from mltop.diagnosis.team import Scene, Suspect, Team
from mltop.diagnosis.words import capital, name
from mltop.model.process import Process
from mltop.model.units import GIB, duration, size

GROWTH_WATCH_S = 120
# A leak in each step shows in the first, and one in each epoch in the later ones.
_SPANS_S = (GROWTH_WATCH_S, 600, 3600)
_PARTS = 6
_LEAST_GROWTH_BYTES, _LEAST_HOST_GROWTH_BYTES = 32 * 2**20, GIB
_WARNING_S, _CRITICAL_S = 24 * 3600, 600
_GPU_ADVICE = "Look for tensors that outlive their step, as in a list of losses, or `total += loss` without .detach()."
_HOST_ADVICE = "Look for a list, cache or log that grows with each step, in the dataset too. `memray attach` finds it."


class _Growth(NamedTuple):
    bytes_per_s: float
    span_s: float
    used_bytes: int


def check_memory_growth(scene: Scene) -> Iterator[Suspect]:
    host = scene.snapshot.host
    host_left = _left(host.memory_total_bytes, host.memory_used_bytes)
    found = []
    growing = any(series.derive(_growth) for (process, _), series in scene.past.memory.items() if process)
    for team in scene.teams if growing else ():
        on_host = [(each, growth) for each in team.members if (growth := _find_growth(scene, each, None))]
        if on_host:
            left = min(
                (each for each in (host_left, on_host[0][0].memory_left_bytes) if each is not None), default=None
            )
            rate = sum(growth.bytes_per_s for _, growth in on_host)
            found.append(
                _report(scene, team, [each for each, _ in on_host], on_host[0][1]._replace(bytes_per_s=rate), left)
            )
        on_gpus = [
            (each, growth, gpu, _left(gpu.memory_total_bytes, gpu.memory_used_bytes))
            for each in team.members
            for use in each.gpus
            if (gpu := scene.gpus.get(use.index)) and (growth := _find_growth(scene, each, use.index))
        ]
        if on_gpus:
            _, growth, _, left = min(on_gpus, key=lambda each: (each[3] or 0) / each[1].bytes_per_s)
            causes = list({each[0].pid: each[0] for each in on_gpus}.values())
            yield _report(scene, team, causes, growth, left, [each[2].index for each in on_gpus])
    yield from found
    # Forked workers that copy their parent's pages use more and more, while no process's own figure grows.
    if not found and (growth := _find_growth(scene, None, None)):
        yield _report(scene, None, [], growth, host_left)


def _left(total: int | None, used: int | None) -> int | None:
    return None if total is None or used is None else max(total - used, 0)


def _find_growth(scene: Scene, process: Process | None, gpu: int | None) -> _Growth | None:
    series = scene.past.memory.get((process.key if process else None, gpu))
    return series.derive(_growth if process else _host_growth) if series else None


def _host_growth(series: Series[int]) -> _Growth | None:
    return _growth(series, _LEAST_HOST_GROWTH_BYTES)


def _growth(series: Series[int], least: int = _LEAST_GROWTH_BYTES) -> _Growth | None:
    if series.span_s < GROWTH_WATCH_S - 2 * MEMORY_STEP_S or not _has_risen(series):
        return None
    spans = dict.fromkeys(min(span_s, series.span_s) for span_s in _SPANS_S)
    return next(filter(None, (_rises(series, span_s, least) for span_s in spans)), None)


def _has_risen(series: Series[int]) -> bool:
    values = series.last(_SPANS_S[-1])
    return values[0] > min(values)


def _rises(series: Series[int], span_s: float, least_bytes: int) -> _Growth | None:
    """By the least in each part of the time, since a step's peaks come and go. Warm-up slows down; a leak does not."""
    values = series.last(span_s)[::-1]
    if len(values) < _PARTS:
        return None
    edges = [round(len(values) * part / _PARTS) for part in range(_PARTS + 1)]
    floors = [min(values[start:end]) for start, end in pairwise(edges)]
    rises, grown = [after - before for before, after in pairwise(floors)], floors[-1] - floors[0]
    usual = grown / len(rises)
    if grown < least_bytes or min(rises) < usual / 10 or rises[-1] + rises[-2] < usual or values[-1] <= floors[-2]:
        return None
    return _Growth((rises[-1] + rises[-2] + rises[-3]) / 3 / (span_s / _PARTS), span_s, values[-1])


def _report(
    scene: Scene,
    team: Team | None,
    causes: list[Process],
    growth: _Growth,
    left: int | None,
    gpus: list[int] | None = None,
) -> Suspect:
    left_s = None if left is None else left / growth.bytes_per_s
    what = f"the {'GPU' if gpus else 'host'} memory of {name(causes)}" if causes else "this host's memory use"
    end = "" if left_s is None else f", and runs out in about {duration(max(left_s, 10))}"
    summary = (
        f"{capital(what)} has grown by {size(60 * growth.bytes_per_s)} a minute for {duration(growth.span_s)}{end}."
    )
    severity = "info" if left_s is None or left_s > _WARNING_S else "critical" if left_s < _CRITICAL_S else "warning"
    evidence = [
        *figure("growth", growth.bytes_per_s, "bytes_per_s"),
        *figure("in use", growth.used_bytes, "bytes"),
        *figure("left", left, "bytes"),
        *figure("time until it runs out", left_s, "s"),
    ]
    unowned = "No watched process accounts for it. Look at other processes, at /dev/shm, and at loader workers, which "
    unowned += "copy their parent's Python objects page by page."
    return scene.suspect(
        "memory_growth",
        f"{team.key if team else ''}/{'gpu' if gpus else 'host'}",
        severity if team or not scene.attached else "info",
        summary,
        _GPU_ADVICE if gpus else _HOST_ADVICE if team else unowned,
        evidence,
        seen_s=growth.span_s,
        processes=causes,
        gpus=gpus or (),
    )
