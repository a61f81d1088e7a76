"""Links with their rates, their neighbours and their users."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from mltop.analysis.network.health import WINDOW_S, HealthHistory
from mltop.analysis.network.troubles import has_carried_traffic
from mltop.analysis.rates import Rates
from mltop.model.arithmetic import rounded, total, whole
from mltop.model.gpu import Gpu
from mltop.model.link import Link
from mltop.model.readings import GpuPath, LinkReading, Readings

Way = Literal["tx", "rx"]
WAYS: tuple[Way, ...] = ("tx", "rx")
OwnRates = Mapping[Way, Mapping[str, float | None]]

# Bonds and EFA carry several times the speed that they state. Beyond that, the counter has jumped.
_MOST_LINE_SPEEDS = 8
_ALWAYS_PLAUSIBLE, _NEVER_PLAUSIBLE = 50e9, 1e12  # bytes per second
_GONE = "The kernel no longer lists its device."
_JUMPED = "A byte counter was reset, wrapped or jumped, so this interval has no rate."


class Links:
    def __init__(self) -> None:
        self._rates: Rates[str] = Rates()
        self._first_read_at: dict[tuple[str, Way], float] = {}
        self._health = HealthHistory()
        self._used_ports: dict[str, tuple[Link, float]] = {}

    def update(self, readings: Readings, gpus: Sequence[Gpu]) -> tuple[Link, ...]:
        readings = replace(readings, links=self._vanished(readings) + _read_together(readings.links))
        self._rates.begin_tick()
        self._first_read_at = {
            (each.link.name, way): self._first_read_at.get((each.link.name, way), each.read_at)
            for each in readings.links
            for way in WAYS
            if _has_counter(each.link, way)
        }
        names = {each.link.name for each in readings.links}
        links = []
        for each in readings.links:
            link = self._with_rates(each)
            link = replace(link, parents=tuple(name for name in link.parents if name in names))
            if link.rdma and (holders := readings.rdma_holders.get(link.device)):
                link = replace(link, users=holders.users, users_complete=holders.complete)
            links.append(_with_nearest_gpus(link, each.gpu_paths, gpus))
        health_read_at = {each.link.name: each.health_read_at for each in readings.links}
        return self._health.judge(_within_uplinks(links), health_read_at, readings.now)

    def _vanished(self, readings: Readings) -> tuple[LinkReading, ...]:
        """A card that falls off the bus stays listed for a while. Virtual functions come and go with containers."""
        present = {each.link.name: each.link for each in readings.links}
        failed = any(source.name == "rdma" and source.state == "failed" for source in readings.sources)
        self._used_ports = {
            name: (link, seen_at)
            for name, (link, seen_at) in self._used_ports.items()
            if readings.now - seen_at <= WINDOW_S and not failed
        } | {
            name: (link, readings.now)
            for name, link in present.items()
            if link.virtual in (None, "bond") and has_carried_traffic(link)
        }
        gone = (link for name, (link, _) in self._used_ports.items() if name not in present)
        unknown = (
            replace(link, state="gone", tx_bytes=None, rx_bytes=None, errors=None, detail=_GONE) for link in gone
        )
        return tuple(LinkReading(link=link, read_at=readings.now) for link in unknown)

    def _with_rates(self, reading: LinkReading) -> Link:
        link = reading.link
        tx, rx = self._rates.update(link.name, reading.read_at, (link.tx_bytes, link.rx_bytes))
        rates: dict[Way, float | None] = {"tx": _plausible(tx, link), "rx": _plausible(rx, link)}
        jumped = any(
            rate is None and self._first_read_at.get((link.name, way), reading.read_at) < reading.read_at
            for way, rate in rates.items()
        )
        detail = link.detail or (_JUMPED if jumped else None)
        return replace(link, tx_bytes_per_s=rounded(rates["tx"]), rx_bytes_per_s=rounded(rates["rx"]), detail=detail)


def own_rates(links: Sequence[Link]) -> OwnRates:
    """For the counted links: each one's rate, less what belongs to the other of RDMA and IP.

    IPoIB passes through an InfiniBand port's counters, and Soft-RoCE through an interface's.
    """
    return {way: _own_rates(links, way) for way in WAYS}


def host_rate(links: Sequence[Link], own: OwnRates, way: Way, *, rdma: bool) -> float | None:
    """Links that have no counters are left out. One whose counter has no rate just now makes the sum unknown."""
    rates = own[way]
    return whole(rates[link.name] for link in links if link.counted and link.rdma == rdma and _has_counter(link, way))


def _own_rates(links: Sequence[Link], way: Way) -> dict[str, float | None]:
    by_name = {link.name: link for link in links}
    foreign: defaultdict[str, float] = defaultdict(float)
    for link in links:
        if link.counted and (link.within_parents or link.kind == "ipoib") and (rate := _rate(link, way)):
            carriers = _carriers(link, by_name)
            carried = total(_rate(each, way) for each in carriers)
            for each in carriers if carried else ():
                foreign[each.name] += rate * (_rate(each, way) or 0) / (carried or 1)
    rates = {link.name: _rate(link, way) for link in links if link.counted}
    return {name: rate and max(rate - foreign[name], 0) for name, rate in rates.items()}


def _read_together(readings: Sequence[LinkReading]) -> tuple[LinkReading, ...]:
    """A Soft-RoCE port is subtracted from its interface, so both must be from the same instant."""
    seen = {
        name: (each.parent_bytes, each.read_at) for each in readings if each.parent_bytes for name in each.link.parents
    }

    def as_seen(reading: LinkReading) -> LinkReading:
        (tx, rx), read_at = seen[reading.link.name]
        return replace(reading, link=replace(reading.link, tx_bytes=tx, rx_bytes=rx), read_at=read_at)

    return tuple(as_seen(each) if each.link.name in seen else each for each in readings)


def _rate(link: Link, way: Way) -> float | None:
    return link.tx_bytes_per_s if way == "tx" else link.rx_bytes_per_s


def _has_counter(link: Link, way: Way) -> bool:
    return (link.tx_bytes if way == "tx" else link.rx_bytes) is not None


def _carriers(link: Link, links: Mapping[str, Link]) -> list[Link]:
    """The counted links under this one that are of the other of RDMA and IP."""
    found, seen, ahead = [], {link.name}, list(link.parents)
    while ahead:
        if (below := links[ahead.pop()]).name not in seen:
            seen.add(below.name)
            if below.counted and below.rdma != link.rdma:
                found.append(below)
            else:
                ahead += below.parents
    return found


def _plausible(rate: float | None, link: Link) -> float | None:
    line_rate = link.speed_bits_per_s / 8 if link.speed_bits_per_s else _NEVER_PLAUSIBLE
    most = min(max(_MOST_LINE_SPEEDS * line_rate, _ALWAYS_PLAUSIBLE), _NEVER_PLAUSIBLE)
    return rate if rate is not None and rate <= most else None


def _within_uplinks(links: Sequence[Link]) -> list[Link]:
    """Once a card works as a switch, its uplink counts the whole physical port, RDMA included."""
    uplinks = {name for link in links if link.virtual == "representor" for name in link.parents}
    uplinks |= {link.name for link in links if not link.rdma and uplinks.intersection(link.parents)}
    return [replace(link, within_parents=True) if uplinks.intersection(link.parents) else link for link in links]


def _with_nearest_gpus(link: Link, paths: Mapping[str, GpuPath], gpus: Sequence[Gpu]) -> Link:
    known = {gpu.index: paths[gpu.pci_bus_id] for gpu in gpus if gpu.pci_bus_id and gpu.pci_bus_id in paths}
    if not known:
        return link
    best = max(known.values(), key=lambda path: path.closeness)
    nearest = tuple(index for index, path in known.items() if path.closeness == best.closeness)
    return replace(link, nearest_gpus=nearest, gpu_distance=best.name)
