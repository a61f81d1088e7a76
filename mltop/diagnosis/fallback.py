"""`tcp_fallback`: ranks speak TCP though the host has RDMA."""

from collections.abc import Iterator

from mltop.diagnosis.device import figure
from mltop.diagnosis.team import SHORTEST_WINDOW_S, Suspect, Team
from mltop.diagnosis.words import subject
from mltop.model.arithmetic import total
from mltop.model.process import Process
from mltop.model.units import byte_rate, plural, said_of

_FALLBACK_BYTES_PER_S = 1e6


def check_tcp_fallback(team: Team) -> Iterator[Suspect]:
    scene, seconds = team.scene, team.scene.window_s
    ports = [link for link in scene.snapshot.links if link.rdma and link.state == "up"]
    # Parameter servers speak TCP by design.
    peers = [each for each in scene.snapshot.processes if each.job and each.job == team.members[0].job]
    if not ports or not team.distributed or any(each.role in ("ps", "server") for each in peers):
        return
    if team.watched_s < SHORTEST_WINDOW_S:
        return
    senders = [each for each in team.members if _keeps_exchanging(team, each)]
    tcp = total(team.mean(each, "exchange_bytes_per_s") for each in senders)
    rates = [team.port_rate(port, seconds) for port in ports]
    logged = any(
        each.nccl and (each.nccl.transport, each.nccl.transport_source) == ("socket", "log") for each in senders
    )
    # TCP over IPoIB counts on the port too.
    ipoib = any(link.kind == "ipoib" and link.state == "up" for link in scene.snapshot.links)
    idle = None not in rates and (total(rates) or 0) <= max(_FALLBACK_BYTES_PER_S, 1.5 * (tcp or 0) * ipoib)
    if not tcp or not (idle or logged):
        return
    summary = (
        f"{subject(senders, 'exchanges', 'exchange')} {byte_rate(tcp)} with other hosts over TCP, and "
        f"{'leave' if senders[1:] else 'leaves'} {plural(len(ports), 'RDMA port')} unused."
    )
    evidence = [*figure("sent over TCP", tcp, "bytes_per_s"), *figure("RDMA traffic", total(rates), "bytes_per_s")]
    links = (port.name for port in ports)
    yield scene.suspect(
        "tcp_fallback",
        team.key,
        "warning",
        summary,
        said_of(senders, _fallback_advice(senders[0])),
        evidence,
        seen_s=team.watched_s,
        processes=senders,
        links=links,
        teams=[team.key],
    )


def _keeps_exchanging(team: Team, process: Process) -> bool:
    """Not only once, as for a broadcast of the weights."""
    rates = team.scene.past.processes[process.key].known(lambda each: each.exchange_bytes_per_s, team.scene.window_s)
    busy = sum(rate >= _FALLBACK_BYTES_PER_S for rate in rates)
    return busy > 1 and team.reaches("tcp_fallback", busy / len(rates), 0.4)


def _fallback_advice(process: Process) -> str:
    if not process.on_gpu:
        return "Its backend, such as gloo, speaks only TCP. On CPUs, the mpi backend can use RDMA."
    if process.nccl is None:
        return "Its backend, such as gloo, speaks only TCP. Use the nccl backend, which can use RDMA."
    settings = process.nccl.settings or {}
    if settings.get("NCCL_IB_DISABLE", "").strip() == "1":
        return "NCCL_IB_DISABLE=1 is set. Unset it."
    if settings.get("NCCL_NET", "").lower() == "socket":
        return "NCCL_NET=Socket is set. Unset it."
    return (
        "Check that the job has /dev/infiniband and libibverbs, above all in a container, and that NCCL_IB_HCA names "
        "these ports. NCCL_DEBUG=INFO makes NCCL say why it chose sockets."
    )
