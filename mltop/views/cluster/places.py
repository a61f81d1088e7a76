"""Where one host's ranks are in the code. Those at the same place are merged, so that few figures stand for many."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from mltop.model.arithmetic import to_digits, weighted_mean
from mltop.model.job_progress import job_progress
from mltop.model.process import Process
from mltop.model.profile import Profile
from mltop.model.record import Record
from mltop.model.shares import margin
from mltop.model.step_time import Counted, median_step_s
from mltop.views.figures import Bounded

STILL_S = 5  # a rank whose stack is unchanged for this long is shown at that op, not at its largest one
_MOST_COMMAND_CHARACTERS = 200


class Location(NamedTuple):
    """The op that ranks are in, or the reason why it is unknown."""

    words: str
    role: str = ""
    site: str | None = None
    still: bool = False


class Place(Record, frozen=True):
    """Ranks of one host, job and role that are at the same op."""

    location: Location
    amount: Bounded  # their mean share of time there or, if they are stuck, the fewest seconds
    # Ops whose shares are within the margin of error of that one. Sampling error alone must not split a job.
    near: tuple[tuple[Location, Bounded], ...]
    ranks: tuple[int | None, ...]
    process: Process  # the first of them, with the mean figures of all


def find_places(processes: Sequence[Process]) -> tuple[Place, ...]:
    """Return the places of one job and role. A server's processes, and those of no job, each have their own."""
    alike: defaultdict[object, list[tuple[Process, dict[Location, float]]]] = defaultdict(list)
    for process in processes:
        amounts = _locate(process)
        apart = process.pid if process.server or not process.job else None
        alike[apart, next(iter(amounts)), frozenset(amounts)].append((process, amounts))
    places = []
    for found in alike.values():
        members = [process for process, _ in found]
        own, *near = ((each, _merge([amounts[each] for _, amounts in found], each)) for each in found[0][1])
        places.append(Place(*own, tuple(near), tuple(each.rank for each in members), merge_ranks(members)))
    return tuple(places)


def brief_phases(processes: Sequence[Process], weights: Sequence[int] = ()) -> dict[str, float]:
    """Return the mean share of each phase that occurs. `weights` is as in `merge_ranks`."""
    sums, count = defaultdict[str, float](float), 0
    for process, weight in zip(processes, weights or [1] * len(processes), strict=True):
        if process.profile:
            count += weight
            for phase, pct in process.profile.phases.items():
                sums[phase] += weight * pct
    return {phase: round(pct / count, 3) for phase, pct in sums.items() if pct}


def _locate(process: Process) -> dict[Location, float]:
    """Return the rank's location and then those that are near it, each with its amount."""
    profile = process.profile
    if process.state == "stopped":
        return {Location("stopped by a signal", "warning"): 0}
    if profile is None or not profile.ops:
        state = "sampling…" if process.profile_state in ("pending", "ok") else "not sampled"
        return {Location((process.profile_detail or state).partition(". ")[0], "dim"): 0}
    if (op := profile.current_op) and profile.unchanged_s >= STILL_S:
        return {Location(op.name, f"phase.{op.phase}", op.site, still=True): profile.unchanged_s}
    top_pct, amounts = profile.ops[0].pct, dict[Location, float]()
    least_pct = top_pct - abs(margin(profile, top_pct))
    for op in (each for each in profile.ops if each.pct >= least_pct):
        amounts.setdefault(Location(op.name, f"phase.{op.phase}", op.site), op.pct)
    return amounts


def _merge(amounts: list[float], location: Location) -> float:
    return round(min(amounts) if location.still else sum(amounts) / len(amounts), 3)


def merge_ranks(processes: Sequence[Process], weights: Sequence[int] = ()) -> Process:
    """Return the first process with only what the table of ranks shows, and with the figures of all.

    `weights` says for how many ranks each one stands already.
    """
    weights = weights or [1] * len(processes)
    first, step_s = processes[0], median_step_s(processes)
    cpu_pcts = [(each.cpu_pct, n) for each, n in zip(processes, weights, strict=True) if each.cpu_pct is not None]
    sampled = next((each.profile for each in processes if each.profile), None)
    profile = sampled and Profile(
        **{name: getattr(sampled, name) for name in ("window_s", "thread", "samples", "lost_pct", "margin_pct")},
        phases=brief_phases(processes, weights),
        step_s=step_s and float(step_s),
        step_unit=sampled.step_unit,
        step_source="counter" if isinstance(step_s, Counted) else None,
    )
    starts = accumulate(map(len, first.command), initial=0)
    words = zip(first.command, starts, strict=False)
    kept = "pid", "start_time", "name", "world_size", "role", "server", "engine_loop"
    return Process(
        **{name: getattr(first, name) for name in kept},
        command=tuple(word for word, start in words if start < _MOST_COMMAND_CHARACTERS or word.endswith(".py")),
        cpu_pct=to_digits(weighted_mean(cpu_pcts), 5) if cpu_pcts else None,
        serving=first.serving and replace(first.serving, options={}),
        progress=job_progress(processes, weights),
        profile=profile,
    )
