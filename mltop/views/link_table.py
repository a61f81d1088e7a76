"""The network: its links as a table, or all of them in one line."""

from collections import Counter
from collections.abc import Callable

from mltop.model.arithmetic import total
from mltop.model.history import History
from mltop.model.link import Link
from mltop.model.link_counters import count_faults
from mltop.model.snapshot import Snapshot
from mltop.model.units import bit_rate, byte_rate, ranges
from mltop.views.bars import meter, sparkline
from mltop.views.columns import Column, text_column
from mltop.views.figures import show
from mltop.views.lines import Line, dim, fit, join, join_fitting, plain
from mltop.views.link_tree import LinkRow
from mltop.views.severity import severity_role

_KINDS = {
    "infiniband": "InfiniBand",
    "roce": "RoCE",
    "efa": "EFA",
    "iwarp": "iWARP",
    "omnipath": "Omni-Path",
    "ethernet": "Ethernet",
    "ipoib": "IPoIB",
}
_VIRTUAL = {"vlan": "VLAN", "vf": "VF", "partition": "child", "software": "soft"}
_LABELS = {
    "down": "not up",
    "slow": "slower than its siblings",
    "narrow_pcie": "narrow PCIe link",
    "saturated": "counters saturated",
    "link_lost": "went down",
    "signal": "signal errors",
    "upstream": "errors upstream",
    "connections": "failed requests",
}
_RATE_WIDTH, _SHORTEST_BAR = 10, 4


def kind_name(link: Link) -> str:
    kind = _KINDS.get(link.kind, link.kind)
    if link.virtual is None:
        return kind
    virtual = _VIRTUAL.get(link.virtual, link.virtual)
    if link.kind in ("ethernet", "other") and link.virtual != "vf":
        return "virtual" if link.virtual == "software" else virtual
    return f"{kind.replace('InfiniBand', 'IB')} {virtual}"


def link_figure(name: str, field: str) -> Callable[[Snapshot], float | None]:
    return lambda moment: next((getattr(link, field) for link in moment.links if link.name == name), None)


def _name(row: LinkRow, _: int) -> Line:
    return [(row.branch, "dim"), (row.link.name, "" if row.link.counted else "dim")]


def _state(row: LinkRow, _: int) -> Line:
    down = next((severity_role(each.severity) for each in row.link.troubles if each.kind == "down"), "dim")
    return [(row.link.state or "-", "good" if row.link.state == "up" else down)]


def _rate(link: Link, rate: float | None) -> Line:
    mark = "~" if link.estimated and rate else ""
    return show(rate, lambda value: mark + byte_rate(value), "" if link.counted else "dim")


def _errors(row: LinkRow, _: int) -> Line:
    if grown := count_faults(row.link.error_growth):
        notable = any(each.counters and each.severity != "info" for each in row.link.troubles)
        return [(f"+{grown:,}", "warning" if notable else "")]
    return show(grown, "{:,}", "dim")


def _note(row: LinkRow, _: int = 0) -> Line:
    link = row.link
    labels = (
        [(_LABELS.get(each.kind, each.kind.replace("_", " ")), severity_role(each.severity))]
        for each in link.troubles
        if each.kind != "congestion"  # every busy port has some
    )
    members = dim(f"on {' + '.join(link.parents)}") if len(link.parents) > 1 else []
    return join([*labels, members, dim(link.detail) if link.detail else []], ", ")


def _users(row: LinkRow) -> str:
    names = Counter(user.name or "?" for user in row.link.users or ())
    return ", ".join(f"{count}× {name}" if count > 1 else name for name, count in names.items())


def _nearest_gpus(row: LinkRow) -> str:
    return ranges(row.link.nearest_gpus)


def _traffic_column(title: str, help: str, field: str, priority: int) -> Column[LinkRow]:
    def cell(row: LinkRow, width: int) -> Line:
        rate, room = getattr(row.link, field), width - _RATE_WIDTH - 1
        use = meter(rate and rate * 8, _speed(row.link), room, "traffic") if room >= _SHORTEST_BAR else []
        return join([fit(_rate(row.link, rate), _RATE_WIDTH, right=True), use], " ")

    return Column(title.rjust(_RATE_WIDTH), help, cell, _RATE_WIDTH, priority, right=False, ideal=19, grow_to=34)


def _speed(link: Link) -> int | None:
    """Return the link's speed, or None if it is down. A port that is down still reports one."""
    return None if link.state in ("down", "gone") else link.speed_bits_per_s


def _history_column(history: History) -> Column[LinkRow]:
    def cell(row: LinkRow, width: int) -> Line:
        if not row.link.speed_bits_per_s:
            return []
        values = history.series(link_figure(row.link.name, "tx_bytes_per_s"), width, ("tx", row.link.name))
        return sparkline(values, row.link.speed_bits_per_s / 8, "traffic")

    return Column(
        "TX HISTORY", "", cell, 12, 11, right=False, grow_to=60, relevant=lambda row: row.link.speed_bits_per_s
    )


def link_columns(history: History | None = None) -> list[Column[LinkRow]]:
    return [
        Column("LINK", "A dim link's bytes are counted on the link above it", _name, 6, 0, right=False, fit_to=24),
        Column("KIND", "", lambda row, _: dim(kind_name(row.link)), 6, 5, right=False, fit_to=14),
        Column("STATE", "", _state, 5, 3, right=False, fit_to=8),
        Column("SPEED", "", lambda row, _: show(_speed(row.link), bit_rate), 8, 4, fit_to=10),
        text_column("GPU", "The nearest on the PCI tree", _nearest_gpus, 3, 7, right=True, fit_to=7),
        _traffic_column("RX", "Received by the whole link, with a bar against line speed", "rx_bytes_per_s", 1),
        _traffic_column("TX", "Sent. With ~, an estimate", "tx_bytes_per_s", 2),
        *([_history_column(history)] if history else []),
        Column("ERRORS", "New within five minutes, while mltop watched", _errors, 6, 6, fit_to=13),
        text_column("HELD BY", "Who holds its RDMA device", _users, 7, 10, fit_to=24),
        Column("NOTE", "", _note, 14, 4, right=False, fit_to=24, grow_to=120, relevant=_note),
    ]


def network_summary(snapshot: Snapshot, width: int) -> Line:
    return join_fitting(network_parts(snapshot), width, gap="   ")


def network_parts(snapshot: Snapshot) -> list[Line]:
    """Return the host's RDMA, IP and NVLink traffic, the most important first."""
    host, ports = snapshot.host, [link for link in snapshot.links if link.rdma]
    ip = join([plain("IP"), _rates(host.network_rx_bytes_per_s, host.network_tx_bytes_per_s)], " ")
    nvlink = total(gpu.nvlink_tx_bytes_per_s for gpu in snapshot.gpus)
    parts = [ip, join([plain("NVLink"), show(nvlink, byte_rate)], " ") if nvlink is not None else []]
    if ports:
        up = sum(port.state == "up" for port in ports)
        name = "IB" if all(port.kind == "infiniband" for port in ports) else "RDMA"
        faulty = any(trouble.severity == "critical" for port in ports for trouble in port.troubles)
        states = [(f"{name} ", ""), (f"{up}/{len(ports)} up", "fault" if faulty else "good" if up else "dim")]
        unknown = sum(port.state == "up" and None in (port.tx_bytes, port.rx_bytes) for port in ports)
        partial = dim(f"+{unknown} unknown") if 0 < unknown < up else []
        parts.insert(0, join([states, _rates(host.rdma_rx_bytes_per_s, host.rdma_tx_bytes_per_s), partial], " "))
    elif rdma := snapshot.source("rdma"):
        parts.append(dim("no InfiniBand" if rdma.state == "unavailable" else f"InfiniBand {rdma.state}"))
    return parts


def _rates(received: float | None, sent: float | None) -> Line:
    return [("rx ", "dim"), *show(received, byte_rate), (" tx ", "dim"), *show(sent, byte_rate)]
