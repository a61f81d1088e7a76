"""Finds the few GPUs or links of a job that differ from the others of their model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median_high
from typing import Generic, NamedTuple, TypeVar

from mltop.diagnosis.candidate import Candidate, figure
from mltop.diagnosis.job import JobContext
from mltop.diagnosis.kind import Kind
from mltop.model.gpu import Gpu
from mltop.model.hosts import host_ranges
from mltop.model.link import Link

Part = TypeVar("Part", Gpu, Link)

FEWEST_COMPARED, LOWER_PCT = 3, 10
_MOST_ODD_SHARE = 1 / 3


def _is_lower(own: float, usual: float) -> bool:
    return own < (1 - LOWER_PCT / 100) * usual


@dataclass(frozen=True)
class Property(Generic[Part]):
    name: str
    unit: str
    read: Callable[[Part], float | None]
    show: Callable[[float], str]
    advice: str
    is_odd: Callable[[float, float], bool] = _is_lower  # takes its own value, and the usual one
    severity: str = "warning"


class _Reading(NamedTuple):
    host: str
    part: Gpu | Link
    value: float
    usual: float


def report_odd_parts(
    job: JobContext, kind: Kind, prop: Property[Part], models: Iterable[Sequence[tuple[str, Part]]]
) -> Iterator[Candidate]:
    """Yield a candidate if some parts differ in that property. Each of `models` lists like parts, with their hosts."""
    odd: list[_Reading] = []
    for parts in models:
        known = [(host, part, value) for host, part in parts if (value := prop.read(part)) is not None]
        if len(known) >= FEWEST_COMPARED:
            usual = median_high(value for _, _, value in known)
            found = [_Reading(host, part, value, usual) for host, part, value in known if prop.is_odd(value, usual)]
            odd += found if len(found) <= _MOST_ODD_SHARE * len(known) else []
    if not odd:
        return
    first: _Reading = odd[0]
    hosts = [each.host for each in odd]
    what = f"GPU {first.part.index}" if isinstance(first.part, Gpu) else first.part.name
    where, where_more = (f" on {first.host}", f", on {host_ranges(hosts[1:])}") if job.across_hosts else ("", "")
    more = f" Likewise {len(odd) - 1} more{where_more}." if len(odd) > 1 else ""
    values = f"{prop.show(first.value)}, and its peers {prop.show(first.usual)}"
    gpus = {(each.host, each.part.index) for each in odd if isinstance(each.part, Gpu)}
    causes = [rank for rank in job.ranks if any((rank.host, gpu.index) in gpus for gpu in rank.gpus)]
    yield job.candidate(
        kind,
        prop.severity,
        f"{what}{where} has a {prop.name} of {values}.{more}",
        prop.advice,
        [*figure(f"its {prop.name}", first.value, prop.unit), *figure("its peers'", first.usual, prop.unit)],
        sorted(causes, key=lambda rank: rank.host != first.host),
        seen_s=0,
        variant=prop.name,
        host=first.host,
        hosts=tuple(dict.fromkeys(hosts)),
        gpus=tuple(sorted(index for host, index in gpus if host == first.host)),
        links=tuple(each.part.name for each in odd if isinstance(each.part, Link) and each.host == first.host),
    )
