"""Checks one link's state, speed and error counters, and says in words what is wrong."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from mltop.model.finding import SEVERITIES
from mltop.model.link import Link, LinkTrouble
from mltop.model.link_counters import COUNTER_BITS, HEALTH_COUNTERS

_MANAGEMENT_BYTES = 10_000  # a port that only ever answered the subnet manager has a few packets
_CABLE = "Reseat or replace its cable or transceiver."
_MEANINGS = {
    "link_lost": ("The link dropped", "If nobody restarted it, check its cable and switch port."),
    "signal": ("Data arrives corrupted, or the link had to retrain", _CABLE),
    "upstream": ("Packets arrive already marked as bad", "The fault lies on another link, beyond the switch."),
    "drops": ("It drops packets", "The port or the switch is overloaded, or the link was down."),
    "retries": ("Packets are lost and sent again", "That costs throughput. Check the path for drops and flow control."),
    "slow_receiver": ("A receiver had no buffer ready", "Look for a rank that is short of CPU."),
    "connections": ("Requests fail", "A peer cannot be reached, or a job was killed."),
    "congestion": (
        "It has to wait for the fabric",
        "Some of that is normal under load. Compare it with the other ports.",
    ),
    "misconfiguration": (
        "It ignores or refuses packets",
        "Ask an admin to check its partition and congestion control.",
    ),
}


def check_link(link: Link, siblings: Sequence[Link], outages: int, *, should_be_up: bool) -> tuple[LinkTrouble, ...]:
    """Return the link's problems, most serious first. `outages` is how often it was recently seen to go down."""
    if _comes_and_goes(link) and not (siblings or link.errors or link.pcie_width):
        return ()  # a host can have hundreds
    found = [*_check_state(link, outages, should_be_up), *_check_speed(link, siblings), *_check_saturation(link)]
    reported = any(trouble.kind in ("down", "flapping") for trouble in found)
    found += [trouble for trouble in _check_error_growth(link) if not (reported and trouble.kind == "link_lost")]
    return tuple(sorted(found, key=lambda trouble: -SEVERITIES.index(trouble.severity)))


def group_siblings(links: Sequence[Link]) -> dict[str, list[Link]]:
    """Return for each link those that should be as fast: ports on the same model of card, or in one bond."""
    working = {link.name: link for link in links if link.state == "up" and link.speed_bits_per_s}
    groups: defaultdict[object, list[Link]] = defaultdict(list)
    for link in links:
        if link.rdma and link.name in working:
            groups[link.kind, link.model, link.virtual].append(link)
        elif link.virtual == "bond" and not link.rdma:
            groups[link.name] = [working[name] for name in link.parents if name in working]
    return {link.name: group for group in groups.values() for link in group}


def has_carried_traffic(port: Link) -> bool:
    return port.rdma and (port.rx_bytes or 0) + (port.tx_bytes or 0) > _MANAGEMENT_BYTES


def _comes_and_goes(link: Link) -> bool:
    """A container's interface goes down whenever the container ends."""
    return not link.counted and link.virtual not in (None, "bond")


def _check_state(link: Link, outages: int, should_be_up: bool) -> Iterator[LinkTrouble]:
    if _comes_and_goes(link):
        return
    severity = "critical" if link.rdma else "warning"
    was_used = should_be_up or has_carried_traffic(link)  # a port that was never cabled is no fault
    if link.rdma and link.state in ("init", "armed"):
        text = "Its cable works, but no subnet manager has set it up. Check that one runs, with sminfo."
        yield LinkTrouble(kind="down", severity=severity if was_used else "info", summary=text)
    elif link.state == "gone":
        text = "It was in use, and has vanished. The card may have failed or been reset. Look in dmesg."
        yield LinkTrouble(kind="down", severity=severity, summary=text)
    elif link.state not in ("up", None) and was_used:
        advice = "Check what it runs on or connects to." if link.virtual else "Check its cable and switch port."
        text = f"It was in use, and is now {link.state}. {advice}"
        yield LinkTrouble(kind="down", severity=severity, summary=text)
    growth = link.error_growth or {}
    lost = tuple(name for name in growth if HEALTH_COUNTERS[name].kind == "link_lost")
    if (times := max([outages, *(growth[name] for name in lost)])) > 1:
        text = f"It went down {times} times within five minutes. {_CABLE}"
        yield LinkTrouble(kind="flapping", severity=severity, counters=lost, summary=text)


def _check_speed(link: Link, siblings: Sequence[Link]) -> Iterator[LinkTrouble]:
    speeds = Counter(each.speed_bits_per_s or 0 for each in siblings)
    usual = max(speeds, key=lambda speed: (speeds[speed], speed), default=0)
    if (own := link.speed_bits_per_s or usual) < usual:
        # Several at one lower speed are more likely a second fabric, such as the storage's.
        alone = speeds[own] == 1
        others = "its sibling runs" if speeds[usual] == 1 else f"{speeds[usual]} ports like it run"
        advice = "A collective is as slow as its slowest link. Check its cable." if alone else "That may be by design."
        text = f"It runs at {own / 1e9:g} Gb/s, while {others} at {usual / 1e9:g}. {advice}"
        yield LinkTrouble(kind="slow", severity="warning" if alone else "info", summary=text)
    if link.state == "up" and link.pcie_width and link.pcie_width < (link.pcie_width_max or 0):
        text = f"Its PCIe link runs at x{link.pcie_width} of x{link.pcie_width_max}, which can cap its throughput."
        yield LinkTrouble(kind="narrow_pcie", severity="info", summary=text)


def _check_saturation(link: Link) -> Iterator[LinkTrouble]:
    totals = link.errors or {}
    if stuck := tuple(name for name, bits in COUNTER_BITS.items() if totals.get(name) == 2**bits - 1):
        figures = ", ".join(f"{name} {totals[name]:,}" for name in stuck)
        text = f"Counters are stuck at their maximum, and hide new errors ({figures}). An admin can run: perfquery -R"
        yield LinkTrouble(kind="saturated", severity="info", counters=stuck, summary=text)


def _check_error_growth(link: Link) -> Iterator[LinkTrouble]:
    if not link.error_growth:
        return
    for kind, (meaning, advice) in _MEANINGS.items():
        if grown := {name: by for name, by in link.error_growth.items() if HEALTH_COUNTERS[name].kind == kind}:
            notable = any(by >= HEALTH_COUNTERS[name].warns_from for name, by in grown.items())
            figures = ", ".join(f"{name} +{by:,}" for name, by in grown.items())
            yield LinkTrouble(
                kind=kind,
                severity="warning" if notable else "info",
                counters=tuple(grown),
                summary=f"{meaning} ({figures} in {link.error_window_s:.0f} s). {advice}",
            )
