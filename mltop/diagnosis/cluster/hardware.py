"""`gpu_differs` and `link_degraded`: the GPU or the link that is unlike those of the job's other hosts."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median_high
from typing import NamedTuple

from msgspec.structs import replace

from mltop.diagnosis.cluster.crew import Crew
from mltop.diagnosis.device import BUSY_PCT, figure
from mltop.diagnosis.team import Suspect
from mltop.model.gpu import Gpu
from mltop.model.hosts import host_ranges
from mltop.model.link import Link
from mltop.model.units import bit_rate, byte_rate

Part = Gpu | Link

_FEWEST = 3
_MOST_ODD_SHARE = 1 / 3
_HOTTER_C = 15
_CARRYING_BYTES_PER_S = 100e6


class _Trait(NamedTuple):
    name: str
    unit: str
    read: Callable[..., float | None]
    is_odd: Callable[[float, float], bool]  # its own, and the usual
    show: Callable[[float], str]
    severity: str
    advice: str


def _lower(own: float, usual: float) -> bool:
    return own < 0.9 * usual


def _if_busy(gpu: Gpu, value: float | None) -> float | None:
    """An idle GPU cools down, and slows its memory and its PCIe link to save power."""
    return value if (gpu.util_pct or 0) >= BUSY_PCT else None


_RESEAT = "Have an admin reseat the card, or leave that host out."
_GPU_TRAITS = (
    _Trait(
        "power limit",
        "w",
        lambda gpu: gpu.power_limit_w,
        _lower,
        "{:.0f} W".format,
        "warning",
        "It will run slower under full load. An admin sets the limit with: nvidia-smi -pl WATTS -i INDEX",
    ),
    _Trait(
        "PCIe width",
        "count",
        lambda gpu: _if_busy(gpu, gpu.pcie_width),
        _lower,
        "x{:.0f}".format,
        "warning",
        f"Copies and network traffic are slower for it. {_RESEAT}",
    ),
    _Trait(
        "memory clock",
        "mhz",
        lambda gpu: _if_busy(gpu, gpu.memory_clock_mhz),
        _lower,
        "{:.0f} MHz".format,
        "warning",
        "Look for locked clocks: nvidia-smi -q -d CLOCK",
    ),
    _Trait(
        "temperature",
        "c",
        lambda gpu: _if_busy(gpu, gpu.temperature_c),
        lambda own, usual: own >= usual + _HOTTER_C,
        "{:.0f} C".format,
        "info",
        "It will be the first to slow down. Have its cooling checked.",
    ),
)
_LINK_TRAITS = (
    _Trait(
        "line speed",
        "bits_per_s",
        lambda link: link.speed_bits_per_s if link.state == "up" else None,
        _lower,
        bit_rate,
        "warning",
        "Collectives go at the pace of the slowest link. Have its cable and its port checked.",
    ),
    _Trait(
        "send rate",
        "bytes_per_s",
        lambda link: link.tx_bytes_per_s if link.rdma else None,
        lambda own, usual: usual >= _CARRYING_BYTES_PER_S and own < 0.02 * usual,
        byte_rate,
        "warning",
        "The job does not use it on that host. Check its state, and NCCL_IB_HCA there.",
    ),
)


def check_hardware(crew: Crew) -> Iterator[Suspect]:
    if len(crew.by_host) < 2:
        return
    used = {(each.host, index) for each in crew.members for index in each.facts.gpus}
    # What a host has found by itself is said once.
    named = {(each.host, link) for each in crew.local for link in each.links}
    named_gpus = {(each.host, index) for each in crew.local if each.kind.startswith("gpu_") for index in each.gpus}
    gpus: defaultdict[object, list[tuple[str, Gpu]]] = defaultdict(list)
    links: defaultdict[object, list[tuple[str, Link]]] = defaultdict(list)
    for host in crew.by_host:
        snapshot = crew.hosts[host]
        for gpu in snapshot.gpus:
            if (host, gpu.index) in used and gpu.state == "ok" and (host, gpu.index) not in named_gpus:
                gpus[gpu.name].append((host, gpu))
        # Where a job has RDMA, its Ethernet carries little of it.
        rdma = any(link.rdma and link.state == "up" for link in snapshot.links)
        for link in snapshot.links:
            if link.rdma == rdma and link.counted and (host, link.name) not in named:
                links[link.name, link.model].append((host, link))
    for trait in _GPU_TRAITS:
        if found := _find_odd(trait, gpus.values()):
            yield _report(crew, "gpu_differs", trait, found)
    for trait in _LINK_TRAITS:
        if odd_links := _find_odd(trait, links.values()):
            yield _report(crew, "link_degraded", trait, odd_links)


def _find_odd(trait: _Trait, kinds: Iterable[Sequence[tuple[str, Part]]]) -> list[tuple[str, Part, float, float]]:
    """The parts that differ from the others of their kind, with host, own value and usual value."""
    found = []
    for alike in kinds:
        known = [(host, part, value) for host, part in alike if (value := trait.read(part)) is not None]
        if len(known) >= _FEWEST:
            usual = median_high(value for _, _, value in known)
            odd = [(host, part, value, usual) for host, part, value in known if trait.is_odd(value, usual)]
            found += odd if len(odd) <= _MOST_ODD_SHARE * len(known) else []
    return found


def _report(crew: Crew, kind: str, trait: _Trait, odd: Sequence[tuple[str, Part, float, float]]) -> Suspect:
    host, part, own, usual = odd[0]
    what = f"GPU {part.index}" if isinstance(part, Gpu) else part.name
    more = f" Likewise {len(odd) - 1} more, on {host_ranges(each[0] for each in odd[1:])}." if odd[1:] else ""
    summary = f"{what} on {host} has a {trait.name} of {trait.show(own)}, and its peers {trait.show(usual)}.{more}"
    evidence = [*figure(f"its {trait.name}", own, trait.unit), *figure("its peers'", usual, trait.unit)]
    gpus = {(each[0], each[1].index) for each in odd if isinstance(each[1], Gpu)}
    causes = [each for each in crew.members if any((each.host, index) in gpus for index in each.facts.gpus)]
    found = crew.suspect(
        kind, trait.severity, summary, trait.advice, evidence, sorted(causes, key=lambda each: each.host != host)
    )
    finding = replace(
        found.finding,
        id=f"{found.finding.id}/{trait.name}",
        host=host,
        hosts=tuple(dict.fromkeys(each[0] for each in odd)),
        gpus=tuple(sorted(index for where, index in gpus if where == host)),
        links=tuple(each[1].name for each in odd if isinstance(each[1], Link) and each[0] == host),
    )
    return found._replace(finding=finding)
