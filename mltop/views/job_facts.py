"""A job's or a rank's traffic, peers and NCCL, in words and small tables."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from mltop.model.arithmetic import total
from mltop.model.job import Job
from mltop.model.nccl import Nccl, Ras, RasRank
from mltop.model.process import Process, TcpPeer
from mltop.model.units import brief_time, byte_count, byte_rate, duration, percent, plural
from mltop.views.columns import Column, draw_table
from mltop.views.figures import show
from mltop.views.job_table import JobRow
from mltop.views.lines import Line, dim, hanging, labelled, paragraphs, plain

_MOST_ROWS = 64

_PEER_COLUMNS: list[Column[TcpPeer]] = [
    Column("TCP PEER", "", lambda peer, _: plain(peer.address) + dim(" local" * peer.local), 8, 0, False, 46),
    Column("RX", "", lambda peer, _: show(peer.rx_bytes_per_s, byte_rate), 9, 1),
    Column("TX", "", lambda peer, _: show(peer.tx_bytes_per_s, byte_rate), 9, 1),
    Column("RESENT", "", lambda peer, _: show(peer.resent_bytes_per_s, byte_rate), 9, 2),
    Column("RTT", "", lambda peer, _: show(peer.round_trip_s, brief_time), 7, 3),
    Column("SOCKETS", "", lambda peer, _: plain(str(peer.connections)), 7, 4),
]


def _rank_state(rank: RasRank, _: int) -> Line:
    role = "fault" if rank.state in ("missing", "dead", "error") else "warning" if rank.lagging else "dim"
    return [("lagging" if rank.lagging and rank.state == "ok" else rank.state, role)]


def _counts(rank: RasRank, _: int) -> Line:
    return plain(", ".join(f"{name} {count:,}" for name, count in (rank.counts or {}).items() if count))


_RAS_COLUMNS: list[Column[RasRank]] = [
    Column("RANK", "", lambda rank, _: plain(str(rank.rank)), 4, 0, fit_to=6),
    Column("STATE", "", _rank_state, 8, 1, right=False),
    Column("BEHIND", "", lambda rank, _: show(rank.behind, "{:,}"), 6, 2),
    Column("HOST", "", lambda rank, _: plain(rank.host or "-"), 8, 3, right=False, fit_to=39),
    Column("PID", "", lambda rank, _: show(rank.pid, "{}"), 7, 5),
    Column("LAUNCHED", "", _counts, 16, 4, right=False, grow_to=200),
]


def job_lines(row: JobRow, width: int) -> list[Line]:
    """Return the details of a job or a rank. A job shows the NCCL figures of its first rank."""
    first = row.members[0]
    nccl = first.nccl or Nccl()
    warnings = dict.fromkeys(text for each in row.members if each.nccl for text in each.nccl.warnings)
    untimed = first.on_gpu and nccl.collectives is None and nccl.collectives_detail  # which says why, and what to do
    facts = {
        "RDMA": _ports(row.job) if row.is_job else ", ".join(nccl.ports or first.rdma_devices or ()),
        "TCP": first.tcp_detail,
        "Per step": _per_step(row),
        "NCCL": _library(nccl) if first.nccl else None,
        "Settings": " ".join(f"{name}={value}" for name, value in (nccl.settings or {}).items()),
        "Conf file": nccl.settings_detail,
        "Collectives": None if untimed else _share(first),
        "Inspector": nccl.collectives_detail if untimed or nccl.collectives_detail != first.collective_detail else None,
    }
    processes = (each for process in row.members for each in (process, *process.workers))
    peers = merge_peers((peer for each in processes for peer in each.tcp_peers or ()), {})
    sections = [
        [line for text in list(warnings)[:3] for line in hanging(f"NCCL: {text}", width, "warning")]
        + labelled(facts, width),
        _ras(row.job.ras, width) if row.job.ras else [],
        draw_table(_PEER_COLUMNS, peers[:_MOST_ROWS], width) if peers else [],
    ]
    return paragraphs(sections)


def _ports(job: Job) -> str | None:
    return job.rdma_detail or (f"No one else holds {', '.join(job.ports)}." if job.ports else None)


def _per_step(row: JobRow) -> str | None:
    job, first = row.job, row.members[0]
    sent, received, parts = job.tx_bytes_per_step, job.rx_bytes_per_step, []
    if row.is_job and (sent or received) and sent is not None and received is not None:
        parts.append(f"About {byte_count(sent)} goes to other hosts, and {byte_count(received)} arrives.")
    if first.tcp_tx_bytes_per_step:
        parts.append(f"PID {first.pid} sends {byte_count(first.tcp_tx_bytes_per_step)} over TCP, to all peers.")
    return " ".join(parts)


def _library(nccl: Nccl) -> str:
    direct = {True: " with GPUDirect", False: " without GPUDirect", None: ""}[nccl.gpu_direct]
    transport = f", transport {nccl.transport}{direct}" if nccl.transport else ""
    return f"{nccl.version or 'Unknown version'}{transport}. {nccl.transport_detail or ''}"


def _share(process: Process) -> str | None:
    if process.collective_pct is None:
        return process.collective_detail
    whose = "its" if process.rank is None else f"rank {process.rank}'s"
    return f"{percent(process.collective_pct)} of {whose} time is in collectives. {process.collective_detail or ''}"


def _ras(ras: Ras, width: int) -> list[Line]:
    communicators = plural(ras.communicator_count or 0, "communicator")
    age = "" if ras.age_s is None else f"{communicators}, {duration(ras.age_s)} ago."
    lines = labelled({"RAS": f"{age} {ras.detail or ''}".strip() or ras.state}, width)
    for group in ras.communicators[:_MOST_ROWS]:
        odd_first = sorted(group.ranks, key=lambda rank: (rank.state == "ok", not rank.lagging))
        members = plural(group.size or len(group.ranks), "rank")
        lines += [dim(f"{members}, {group.missing_count} missing, {group.lagging_count} lagging, in {group.id}")]
        lines += draw_table(_RAS_COLUMNS, odd_first, width) if odd_first else []
    return lines


def merge_peers(peers: Iterable[TcpPeer], names: Mapping[str, str]) -> list[TcpPeer]:
    """Return one peer for each address, the busiest first. An address that is in `names` gives way to its name."""
    by_address: defaultdict[tuple[str, bool], list[TcpPeer]] = defaultdict(list)
    for peer in peers:
        by_address[names.get(peer.address, peer.address), peer.local].append(peer)
    merged = (
        TcpPeer(
            address=address,
            local=local,
            connections=sum(peer.connections for peer in alike),
            tx_bytes_per_s=total(peer.tx_bytes_per_s for peer in alike),
            rx_bytes_per_s=total(peer.rx_bytes_per_s for peer in alike),
            resent_bytes_per_s=total(peer.resent_bytes_per_s for peer in alike),
            round_trip_s=max(peer.round_trip_s or 0 for peer in alike) or None,
        )
        for (address, local), alike in by_address.items()
    )
    return sorted(merged, key=lambda peer: -(peer.tx_bytes_per_s or 0) - (peer.rx_bytes_per_s or 0))
