"""Finds how NCCL reaches other hosts: from its log, or else from the job's traffic."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mltop.model.arithmetic import total
from mltop.model.job import Job
from mltop.model.link import Link
from mltop.model.nccl import NcclLog
from mltop.model.process import Process

_BUSY_BYTES_PER_S = 1e6  # far above heartbeats and the rendezvous store
_TICKS_TO_CHANGE = 3
_PROVIDERS = {"efa": "efa", "tcp": "socket", "sockets": "socket", "verbs": "rdma"}


class Transport(NamedTuple):
    name: str | None
    source: str | None
    detail: str
    ports: tuple[str, ...] = ()


def from_log(log: NcclLog, *, single_host: bool = False) -> Transport | None:
    """Return the transport that the log names. `single_host` means all ranks are here, in one network namespace."""
    if not log.network:
        return None
    # NCCL picks a network even where it needs none.
    if log.gpu_direct is None and (single_host if log.nodes is None or log.skipped else log.nodes == 1):
        if log.multi_node_nvlink and not single_host:  # NCCL_MNNVL_ENABLE=1 turns it on for a single host too
            return Transport("nvlink", "log", "Its log shows multi-node NVLink, and no channel through a network.")
        return Transport("local", "log", "Its log shows no channel through a network, and all ranks are on this host.")
    logged = f"Its log names the network {log.network}"
    if log.network == "Socket":
        cause = ", having found no RDMA device" if log.no_rdma_device else ""
        return Transport("socket", "log", f"{logged}{cause}.", log.interfaces)
    if log.network.startswith("IB"):
        return Transport("rdma", "log", f"{logged}.", log.rdma_ports)
    if log.provider and ("Libfabric" in log.network or "OFI" in log.network):
        return Transport(_PROVIDERS.get(log.provider, log.network), "log", f"{logged}, with provider {log.provider}.")
    return Transport(log.network, "log", f"{logged}.", log.rdma_ports)


def from_evidence(
    process: Process,
    settings: Mapping[str, str],
    job: Job | None,
    ranks: Sequence[Process],
    links: Sequence[Link],
    *,
    single_host: bool = False,
) -> Transport:
    """Infer the transport from settings and from the traffic of all local `ranks`. Often only one carries a host's."""
    if process.role == "launcher":
        return Transport(None, None, "A launcher runs no collectives.")
    if single_host:
        return Transport("local", "evidence", "All its ranks are on this host.")
    distributed = process.job is not None
    network = settings.get("NCCL_NET", "").lower()
    if distributed and network == "socket":
        return Transport("socket", "evidence", "NCCL_NET allows no other network.")

    ports = [link for link in links if link.rdma and job and link.name in job.ports]
    port_tx, port_rx = total(each.tx_bytes_per_s for each in ports), total(each.rx_bytes_per_s for each in ports)
    tcp_tx = total(each.remote_tcp_tx_bytes_per_s for each in ranks)
    if job and len(ranks) < len(job.pids):
        tcp_tx = job.remote_tcp_tx_bytes_per_s
    sole_user = job is not None and job.rdma_tx_bytes_per_s is not None
    # TCP over IPoIB counts on the port too. Data arrives over TCP whatever NCCL uses, so only sending is compared.
    if min(port_tx or 0, port_rx or 0) >= _BUSY_BYTES_PER_S and (port_tx or 0) >= 4 * (tcp_tx or 0):
        name = "efa" if all(each.kind == "efa" for each in ports) else "rdma"
        if sole_user:
            return Transport(name, "evidence", "RDMA ports that only this job holds carry traffic both ways.")
        if distributed and tcp_tx is not None and tcp_tx < _BUSY_BYTES_PER_S:
            return Transport(name, "evidence", "RDMA ports that it shares are busy, and it sends little over TCP.")
    if not distributed:
        return Transport(None, None, "It is not a rank of a known job, and may have loaded NCCL without using it.")

    holds_none = not ports and all(each.rdma_devices == () for each in ranks)
    no_fabric = holds_none or not any(link.rdma for link in links)
    if tcp_tx and _exchanges(ranks) and (no_fabric or (port_tx is not None and port_tx <= 1.5 * tcp_tx)):
        rdma = "it holds no RDMA device" if no_fabric else "its RDMA ports carry no more than that"
        return Transport("socket", "evidence", f"It sends and receives equally over TCP (gloo would too), and {rdma}.")
    if holds_none and not network and settings.get("NCCL_IB_DISABLE", "").strip() == "1":
        return Transport("socket", "evidence", "NCCL_IB_DISABLE is set, and it holds no RDMA device.")
    return Transport(None, None, "Its traffic does not show which network it uses.")


def _exchanges(ranks: Sequence[Process]) -> bool:
    """Return True if the ranks send about as much as they receive, as collectives do and downloads or saves do not."""
    tx = total(each.remote_tcp_tx_bytes_per_s for each in ranks)
    rx = total(each.remote_tcp_rx_bytes_per_s for each in ranks)
    # Next to a heavy download, a single peer can still show it.
    peers = [peer for each in ranks for peer in each.tcp_peers or () if not peer.local]
    flows = [(tx, rx), *((peer.tx_bytes_per_s, peer.rx_bytes_per_s) for peer in peers)]
    return any(out and back and min(out, back) >= max(_BUSY_BYTES_PER_S, out / 2, back / 2) for out, back in flows)


class TransportDebouncer:
    """Keeps an inferred transport until several ticks in a row show another. NCCL keeps its network for life."""

    def __init__(self) -> None:
        self._current: Transport | None = None
        self._contrary_ticks = 0

    def update(self, seen: Transport) -> Transport:
        if self._current and seen.name:
            self._contrary_ticks = 0 if seen.name == self._current.name else self._contrary_ticks + 1
        if seen.name and (not self._current or self._contrary_ticks >= _TICKS_TO_CHANGE):
            self._current, self._contrary_ticks = seen, 0
        return self._current or seen
