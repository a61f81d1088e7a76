"""The network: its links as a table, or all of them in one line."""

from collections.abc import Sequence

from mltop.analysis.rates import total
from mltop.model.link import Link
from mltop.model.snapshot import Snapshot
from mltop.outputs.bars import meter
from mltop.outputs.columns import Column
from mltop.outputs.lines import Line, dim, join, join_fitting, plain
from mltop.outputs.units import bit_rate, byte_rate, show

_KINDS = {
    "infiniband": "InfiniBand",
    "roce": "RoCE",
    "efa": "EFA",
    "iwarp": "iWARP",
    "ethernet": "Ethernet",
    "ipoib": "IPoIB",
}


def shown_links(links: Sequence[Link]) -> list[Link]:
    """Without unplugged interfaces, and without those stacked on others: a host can have hundreds of veths."""
    return [link for link in links if link.rdma or (link.counted and (link.state != "down" or link.rx_bytes))]


def has_failed(link: Link) -> bool:
    """An RDMA port that has carried traffic and is no longer up. One that was never cabled is no fault."""
    return link.rdma and link.state not in ("up", None) and bool(link.rx_bytes or link.tx_bytes)


def describe_outage(link: Link) -> str:
    return f"It has carried traffic, and is now {link.state}. Check its cable and switch port, and ibstat."


def _state(link: Link, _: int) -> Line:
    return [(link.state or "-", "good" if link.state == "up" else "fault" if has_failed(link) else "dim")]


def _use(rate: float | None, link: Link, width: int) -> Line:
    return meter(rate and rate * 8, link.speed_bits_per_s, width, "traffic")


def _errors(link: Link, _: int) -> Line:
    return show(None if link.errors is None else sum(link.errors.values()), "{:,}", "dim")


LINK_COLUMNS: list[Column[Link]] = [
    Column("LINK", "", lambda link, _: plain(link.name), 6, 0, right=False, fit_to=18),
    Column("KIND", "", lambda link, _: dim(_KINDS.get(link.kind, link.kind)), 10, 5, right=False),
    Column("STATE", "", _state, 5, 3, right=False, fit_to=8),
    Column("SPEED", "", lambda link, _: show(link.speed_bits_per_s, bit_rate), 8, 4, fit_to=10),
    Column("RX", "Received, with a bar against line speed", lambda link, _: show(link.rx_bytes_per_s, byte_rate), 9, 1),
    Column(
        "",
        "",
        lambda link, width: _use(link.rx_bytes_per_s, link, width),
        8,
        7,
        right=False,
        grow_to=60,
        relevant=lambda link: link.speed_bits_per_s,
    ),
    Column("TX", "Sent", lambda link, _: show(link.tx_bytes_per_s, byte_rate), 9, 2),
    Column(
        "",
        "",
        lambda link, width: _use(link.tx_bytes_per_s, link, width),
        8,
        8,
        right=False,
        grow_to=60,
        relevant=lambda link: link.speed_bits_per_s,
    ),
    Column("ERRORS", "Since the counters were last reset", _errors, 6, 6, fit_to=13),
    Column(
        "NOTE",
        "",
        lambda link, _: dim(link.detail or ""),
        20,
        6,
        right=False,
        grow_to=200,
        relevant=lambda link: link.detail,
    ),
]


def network_summary(snapshot: Snapshot, width: int) -> Line:
    host, ports = snapshot.host, [link for link in snapshot.links if link.rdma]
    ip = join([plain("IP"), _rates(host.network_rx_bytes_per_s, host.network_tx_bytes_per_s)], " ")
    nvlink = total(gpu.nvlink_tx_bytes_per_s for gpu in snapshot.gpus)
    parts = [ip, join([plain("NVLink"), show(nvlink, byte_rate)], " ") if nvlink is not None else []]
    if ports:
        up = sum(port.state == "up" for port in ports)
        name = "IB" if all(port.kind == "infiniband" for port in ports) else "RDMA"
        faulty = any(map(has_failed, ports))
        states = [(f"{name} ", ""), (f"{up}/{len(ports)} up", "fault" if faulty else "good" if up else "dim")]
        parts.insert(0, join([states, _rates(host.rdma_rx_bytes_per_s, host.rdma_tx_bytes_per_s)], " "))
    elif rdma := snapshot.source("rdma"):
        parts.append(dim("no InfiniBand" if rdma.state == "unavailable" else f"InfiniBand {rdma.state}"))
    return join_fitting(parts, width, gap="   ")


def _rates(received: float | None, sent: float | None) -> Line:
    return [("rx ", "dim"), *show(received, byte_rate), (" tx ", "dim"), *show(sent, byte_rate)]
