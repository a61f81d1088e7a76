"""Adds rates, parents, users, nearest GPUs and health to each link."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from mltop.analysis.network.health import WINDOW_S, HealthHistory
from mltop.analysis.network.link_checks import has_carried_traffic
from mltop.model.arithmetic import rounded, total, whole
from mltop.model.gpu import Gpu
from mltop.model.link import Link
from mltop.model.rates import Rates
from mltop.model.readings import GpuPath, LinkReading, Readings

Direction = Literal["tx", "rx"]
_DIRECTIONS: tuple[Direction, ...] = ("tx", "rx")
OwnRates = Mapping[Direction, Mapping[str, float | None]]

# Bonds and EFA carry several times the speed that they state. Beyond that, the counter has jumped.
_MAX_LINE_SPEEDS = 8
_ALWAYS_PLAUSIBLE, _NEVER_PLAUSIBLE = 50e9, 1e12  # bytes per second
_GONE = "The kernel no longer lists its device."
_JUMPED = "A byte counter was reset, wrapped or jumped, so this interval has no rate."


class Links:
    def __init__(self) -> None:
        self._rates: Rates[str] = Rates()
        self._first_read_at: dict[tuple[str, Direction], float] = {}
        self._health = HealthHistory()
        self._used_ports: dict[str, tuple[Link, float]] = {}

    def update(self, readings: Readings, gpus: Sequence[Gpu]) -> tuple[Link, ...]:
        readings = replace(readings, links=self._vanished(readings) + _read_together(readings.links))
        self._rates.begin_tick()
        self._first_read_at = {
            (each.link.name, direction): self._first_read_at.get((each.link.name, direction), each.read_at)
            for each in readings.links
            for direction in _DIRECTIONS
            if _has_counter(each.link, direction)
        }
        names = {each.link.name for each in readings.links}
        links = []
        for each in readings.links:
            link = self._with_rates(each)
            if not names.issuperset(link.parents):
                link = replace(link, parents=tuple(name for name in link.parents if name in names))
            if link.rdma and (holders := readings.rdma_holders.get(link.device)):
                link = replace(link, users=holders.users, users_complete=holders.complete)
            links.append(_with_nearest_gpus(link, each.gpu_paths, gpus) if each.gpu_paths else link)
        health_read_at = {each.link.name: each.health_read_at for each in readings.links}
        return self._health.update(_mark_within_uplinks(links), health_read_at, readings.now)

    def _vanished(self, readings: Readings) -> tuple[LinkReading, ...]:
        """Return the used RDMA ports that are gone, as when a card falls off the bus. Virtual functions may go."""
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
        rates: dict[Direction, float | None] = {"tx": _plausible(tx, link), "rx": _plausible(rx, link)}
        jumped = None in rates.values() and any(
            rate is None and self._first_read_at.get((link.name, direction), reading.read_at) < reading.read_at
            for direction, rate in rates.items()
        )
        detail = link.detail or (_JUMPED if jumped else None)
        return replace(link, tx_bytes_per_s=rounded(rates["tx"]), rx_bytes_per_s=rounded(rates["rx"]), detail=detail)


def own_rates(links: Sequence[Link]) -> OwnRates:
    """Return each counted link's rates, without RDMA traffic on an IP link or IP traffic on an RDMA port.

    IPoIB passes through an InfiniBand port's counters, and Soft-RoCE through an interface's.
    """
    return {direction: _own_rates(links, direction) for direction in _DIRECTIONS}


def host_rate(links: Sequence[Link], own: OwnRates, direction: Direction, *, rdma: bool) -> float | None:
    """Return the sum over the links that have counters, or None if one of those has no rate just now."""
    rates = own[direction]
    return whole(
        rates[link.name] for link in links if link.counted and link.rdma == rdma and _has_counter(link, direction)
    )


def _own_rates(links: Sequence[Link], direction: Direction) -> dict[str, float | None]:
    by_name = {link.name: link for link in links}
    foreign: defaultdict[str, float] = defaultdict(float)
    for link in links:
        if link.counted and (link.within_parents or link.kind == "ipoib") and (rate := _rate(link, direction)):
            carriers = _carriers(link, by_name)
            carried = total(_rate(each, direction) for each in carriers)
            for each in carriers if carried else ():
                foreign[each.name] += rate * (_rate(each, direction) or 0) / (carried or 1)
    rates = {link.name: _rate(link, direction) for link in links if link.counted}
    return {name: rate and max(rate - foreign[name], 0) for name, rate in rates.items()}


def _read_together(readings: Sequence[LinkReading]) -> tuple[LinkReading, ...]:
    """Give an interface the counters that were read with its Soft-RoCE port's, since those are subtracted from it."""
    seen = {
        name: (each.parent_bytes, each.read_at) for each in readings if each.parent_bytes for name in each.link.parents
    }

    def as_seen(reading: LinkReading) -> LinkReading:
        (tx, rx), read_at = seen[reading.link.name]
        return replace(reading, link=replace(reading.link, tx_bytes=tx, rx_bytes=rx), read_at=read_at)

    return tuple(as_seen(each) if each.link.name in seen else each for each in readings)


def _rate(link: Link, direction: Direction) -> float | None:
    return link.tx_bytes_per_s if direction == "tx" else link.rx_bytes_per_s


def _has_counter(link: Link, direction: Direction) -> bool:
    return (link.tx_bytes if direction == "tx" else link.rx_bytes) is not None


def _carriers(link: Link, links: Mapping[str, Link]) -> list[Link]:
    """Return the counted links that carry this one: RDMA ports under an IP link, or the reverse."""
    found, seen, pending = [], {link.name}, list(link.parents)
    while pending:
        if (below := links[pending.pop()]).name not in seen:
            seen.add(below.name)
            if below.counted and below.rdma != link.rdma:
                found.append(below)
            else:
                pending += below.parents
    return found


def _plausible(rate: float | None, link: Link) -> float | None:
    if rate is None or rate <= _ALWAYS_PLAUSIBLE:
        return rate
    line_rate = link.speed_bits_per_s / 8 if link.speed_bits_per_s else _NEVER_PLAUSIBLE
    return rate if rate <= min(_MAX_LINE_SPEEDS * line_rate, _NEVER_PLAUSIBLE) else None


def _mark_within_uplinks(links: Sequence[Link]) -> list[Link]:
    """Mark the links that an uplink counts too. In switch mode it counts the whole physical port, RDMA included."""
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
