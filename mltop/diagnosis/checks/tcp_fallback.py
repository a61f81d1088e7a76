"""Ranks that speak TCP though their host has RDMA."""

from collections.abc import Iterator

from mltop.diagnosis.candidate import Result, Skipped, figure
from mltop.diagnosis.context import SHORTEST_WINDOW_S, HostContext, LocalRanks
from mltop.diagnosis.kind import Kind, Need, Symptom
from mltop.diagnosis.words import subject
from mltop.model.arithmetic import total
from mltop.model.process import Process
from mltop.model.units import byte_rate, plural

_FALLBACK_BYTES_PER_S = 1e6
_LEAST_BUSY_SHARE = 0.4
_IPOIB_FACTOR = 1.5  # TCP over IPoIB counts on the port too, with its overhead


def check(group: LocalRanks) -> Iterator[Result]:
    host, seconds, ports = group.host, group.host.window_s, group.host.active_ports
    if group.distributed and (hidden := next((each.tcp_detail for each in group.processes if each.tcp_detail), None)):
        yield group.skipped([KIND.name], hidden)
    if not ports or not group.distributed or group.watched_s < SHORTEST_WINDOW_S:
        return
    # Parameter servers speak TCP by design.
    peers = [each for each in host.snapshot.processes if each.job and each.job == group.processes[0].job]
    if any(each.role in ("ps", "server") for each in peers):
        return
    senders = [each for each in group.processes if _keeps_exchanging(group, each)]
    tcp = total(group.mean(each, "exchange_bytes_per_s") for each in senders)
    rates = [group.port_rate(port, seconds) for port in ports]
    logged = any(
        each.nccl and (each.nccl.transport, each.nccl.transport_source) == ("socket", "log") for each in senders
    )
    ipoib = any(link.kind == "ipoib" and link.state == "up" for link in host.snapshot.links)
    idle = None not in rates and (total(rates) or 0) <= max(_FALLBACK_BYTES_PER_S, _IPOIB_FACTOR * (tcp or 0) * ipoib)
    if not tcp or not (idle or logged):
        return
    summary = (
        f"{subject(senders, 'exchanges', 'exchange')} {byte_rate(tcp)} with other hosts over TCP, and "
        f"{'leave' if len(senders) > 1 else 'leaves'} {plural(len(ports), 'RDMA port')} unused."
    )
    evidence = [*figure("sent over TCP", tcp, "bytes_per_s"), *figure("RDMA traffic", total(rates), "bytes_per_s")]
    advice, links = _advice(senders[0]), tuple(port.name for port in ports)
    yield group.candidate(
        KIND, "warning", summary, advice, evidence, senders, None, group.watched_s, gpus=(), links=links
    )


def _keeps_exchanging(group: LocalRanks, process: Process) -> bool:
    """Return whether it exchanges data in many seconds, and not only once, as for a broadcast of the weights."""
    rates = group.series(process).known(lambda each: each.exchange_bytes_per_s, group.host.window_s)
    busy = sum(rate >= _FALLBACK_BYTES_PER_S for rate in rates)
    return busy > 1 and group.reaches(KIND, busy / len(rates), _LEAST_BUSY_SHARE)


def _advice(process: Process) -> str:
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


def _list_doubts(host: HostContext) -> Iterator[Skipped]:
    if port := next((each for each in host.active_ports if each.tx_bytes is None), None):
        yield Skipped((KIND.name,), f"{port.name}: {port.detail or 'Its traffic is unknown.'}")


KIND = Kind(
    name="tcp_fallback",
    order=80,
    when=f"Ranks keep exchanging {byte_rate(_FALLBACK_BYTES_PER_S)} each way with other hosts over TCP, while RDMA "
    "ports are idle or NCCL's log says that it uses sockets.",
    cure="Give NCCL its devices and libraries.",
    needs=(Need.RDMA,),
    check_host=_list_doubts,
    check_local_ranks=check,
    symptom=Symptom.WASTE,
    explains=(Symptom.WAITING,),
    evidence_on="link",
)
