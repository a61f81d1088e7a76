"""All that is known about one link, in words."""

from collections.abc import Sequence

from mltop.analysis.network.traffic import describe_user
from mltop.model.link import Link
from mltop.model.units import bit_rate, byte_count, duration, ranges, said_of
from mltop.views.lines import Line, hanging, labelled
from mltop.views.link_table import kind_name
from mltop.views.severity import severity_role

_DISTANCES = {
    "PIX": "on the same PCIe switch",
    "PXB": "across PCIe switches",
    "PHB": "through the CPU's host bridge",
    "NODE": "on the same NUMA node, through the CPU",
    "SYS": "on another NUMA node",
}


def link_lines(link: Link, width: int) -> list[Line]:
    """Return the link's troubles, and then its other details."""
    lines = [line for each in link.troubles for line in hanging(each.summary, width, severity_role(each.severity))]
    lines += hanging(link.detail or "", width, "dim")
    speed = link.speed_bits_per_s and bit_rate(link.speed_bits_per_s)
    hardware = kind_name(link), speed, link.driver, link.pci_bus_id, link.pcie_width and f"PCIe x{link.pcie_width}"
    distance = _DISTANCES.get(link.gpu_distance or "")
    totals = ", ".join(f"{name} {total:,}" for name, total in (link.errors or {}).items() if total)
    facts = {
        "Health": _health(link),
        "Held by": _users(link),
        "Traffic": _traffic(link),
        "Runs on": ", ".join(link.parents),
        "Near GPU": distance and f"{ranges(link.nearest_gpus)}, {distance} ({link.gpu_distance})",
        "Device": ", ".join(str(part) for part in hardware if part),
        "Counters": totals and f"Since their last reset: {totals}",
    }
    return lines + labelled(facts, width)


def find_gaps(links: Sequence[Link]) -> list[str]:
    """Return each reason for missing figures, after the names of the links that it applies to."""
    reasons = dict.fromkeys(link.detail for link in links if link.detail)
    holders = {reason: [link.name for link in links if link.detail == reason] for reason in reasons}
    return [f"{', '.join(names)}: {said_of(names, reason)}" for reason, names in holders.items()]


def _health(link: Link) -> str | None:
    if link.errors is None:
        return "It shows no error counters." if link.counted else None
    if link.error_growth is None:
        return "Its error counters have been read once, so their growth is not known yet."
    return None if link.error_growth else f"No error counter grew in the last {duration(link.error_window_s or 0)}."


def _users(link: Link) -> str | None:
    if not link.rdma:
        return None
    named = ", ".join(map(describe_user, link.users or ()))
    if link.users_complete:
        return named or "No process."
    return f"{named}, and perhaps others." if named else "Unknown: not every process can be read."


def _traffic(link: Link) -> str | None:
    if link.rx_bytes is None or link.tx_bytes is None:
        return None
    totals = f"{byte_count(link.rx_bytes)} in and {byte_count(link.tx_bytes)} out in all, from every user."
    if link.estimated:
        return f"{totals} Estimated from its share of its interface's packets."
    return totals if link.counted else f"{totals} The host's total counts them on another link."
