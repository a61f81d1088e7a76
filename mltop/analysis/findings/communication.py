"""When every rank waits: `communication_bound`, or a `straggler` on another node. And `tcp_fallback`."""

from collections.abc import Iterator
from typing import NamedTuple

from mltop.analysis.findings.device import figure, together
from mltop.analysis.findings.peers import blocked_in_backward
from mltop.analysis.findings.pipelines import is_pipeline
from mltop.analysis.findings.shares import DEVICE_WAITS, MODEL, PAUSES, at_least, share, steady, top_op
from mltop.analysis.findings.team import SHORTEST_WINDOW_S, Suspect, Team
from mltop.analysis.findings.words import at, name, subject, their
from mltop.analysis.rates import mean, total
from mltop.model.finding import Evidence
from mltop.model.process import Process
from mltop.model.profile import Op
from mltop.model.units import byte_rate, plural

_LEAST_PCT, _LEAST_HIDDEN_PCT = 40, 50
_BUSY_GLOO_PCT, _LEAST_MOVING_PCT = 30, 30  # busy threads of gloo's show that a wait is for data, and not for a peer
# Links that carry this much are what the ranks wait for. With less, they wait for one another.
_BUSY_PORT_SHARE, _BUSY_NVLINK_BYTES_PER_S, _BUSY_PCIE_BYTES_PER_S, _BUSY_TCP_BYTES_PER_S = 0.25, 40e9, 4e9, 10e6
_BUSY_LINK_POINTS = 10  # NCCL's kernels count as SM activity, and draw power, when they move data
_FALLBACK_BYTES_PER_S = 1e6
_CURE = (
    "Communicate less for each unit of work: larger batches, gradient accumulation under no_sync(), gradients in 16 "
    "bits, or fewer and larger collectives."
)


class _Waiting(NamedTuple):
    words: str
    op: Op | None
    evidence: list[Evidence]


def check_communication(team: Team) -> Iterator[Suspect]:
    profiles = [profile for _, profile in team.sampled]
    if not team.distributed or team.unwatched_count or len(profiles) < len(team.members) or is_pipeline(team):
        return
    if any(share(each, *PAUSES, "idle") >= 25 for each in profiles):
        return
    on_gpu = any(team.device(each) for each in team.members)
    busy, traffic = _traffic(team)
    if not (waiting := _gpus_wait(team, links_busy=busy) if on_gpu else _hosts_wait(team)):
        return
    evidence, members = [*waiting.evidence, *traffic], team.members
    if team.remote_count and not busy:
        everyone = f"All {len(members)} ranks here" if members[1:] else f"The rank here, {name(members)},"
        summary = (
            f"{everyone} {'wait' if members[1:] else 'waits'}{at(waiting.op)} while the network carries little. The "
            f"cause may be on another node, among {plural(team.remote_count, 'rank')} there."
        )
        advice = f"The slow rank is the one that waits least. If all wait alike, the network is slow.{team.other_nodes}"
        yield team.suspect("straggler", "warning", summary, advice, evidence, ())
    elif busy or waiting.op:
        summary = f"{subject(members, 'spends', 'spend')} {waiting.words}{at(waiting.op)}."
        advice = f"{_CURE} A slow rank on another node looks similar.{team.other_nodes}" if team.remote_count else _CURE
        yield team.suspect("communication_bound", "warning", summary, advice, evidence, members, waiting.op)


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
        _fallback_advice(senders[0]),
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
    if process.nccl is None or not process.gpus:
        return "Its backend, such as gloo, speaks only TCP. On GPUs, use the nccl backend, which can use RDMA."
    settings = process.nccl.settings or {}
    if settings.get("NCCL_IB_DISABLE", "").strip() == "1":
        return "NCCL_IB_DISABLE=1 is set. Unset it."
    if settings.get("NCCL_NET", "").lower() == "socket":
        return "NCCL_NET=Socket is set. Unset it."
    return (
        "Check that the job has /dev/infiniband and libibverbs, above all in a container, and that NCCL_IB_HCA names "
        "these ports. NCCL_DEBUG=INFO makes NCCL say why it chose sockets."
    )


def _reaches(team: Team, value: float, least: float) -> bool:
    return any(team.reaches(kind, value, least) for kind in ("communication_bound", "straggler"))


def _hosts_wait(team: Team) -> _Waiting | None:
    """The rank that waits least tells the cost of communication. The rest of the others' wait is for that rank."""
    shares = []
    for process, profile in team.sampled:
        seen, hidden = share(profile, "communication"), blocked_in_backward(team, process, profile)
        if hidden > seen:
            moving_data = (team.mean(process, "gloo_cpu_pct") or 0) >= _BUSY_GLOO_PCT
            least = _LEAST_MOVING_PCT if moving_data else _LEAST_HIDDEN_PCT
            enough = _reaches(team, at_least(profile, seen + hidden), least)
            enough = enough and profile.longest_stay_s < profile.window_s / 2
        else:
            enough = _reaches(
                team, min(at_least(profile, seen + hidden), 2 * steady(profile, "communication")), _LEAST_PCT
            )
        if not enough:
            return None
        shares.append((seen + hidden, top_op([profile], "backward" if hidden > seen else "communication"), profile))
    pct, op, profile = min(shares, key=lambda each: each[0])
    evidence = [*figure("time in collectives", pct, "pct"), *figure("margin of error", profile.margin_pct, "pct")]
    return _Waiting(f"{pct:.0f}% of {their(team.members)} time in collectives", op, evidence)


def _gpus_wait(team: Team, *, links_busy: bool) -> _Waiting | None:
    devices = [device for each in team.members if (device := team.device(each))]
    profiles = [profile for _, profile in team.sampled]
    device = together(devices)
    # Backends other than NCCL block the host, and leave the GPU idle.
    if all((each.idle_pct or 0) >= _LEAST_PCT for each in devices):
        if all(share(each, "communication") >= _LEAST_PCT for each in profiles) and (waiting := _hosts_wait(team)):
            return waiting._replace(evidence=[*waiting.evidence, *device.evidence()])
        return None
    waits = (*DEVICE_WAITS, *MODEL, "communication")
    if not all(each.hollow_within(_BUSY_LINK_POINTS * links_busy) for each in devices) or any(
        share(each, *waits) < 50 for each in profiles
    ):
        return None
    if all(each.longest_stay_s > 0.75 * each.window_s for each in profiles) and not device.works:
        return None  # one long wait, or a stall
    measured = [each.collective_pct for each in team.members if each.collective_source == "inspector"]
    pct = min((each for each in measured if each is not None), default=None)
    evidence = [*figure("device time in collectives", pct, "pct"), *device.evidence()]
    if pct is not None and pct >= _LEAST_PCT:
        return _Waiting(f"{pct:.0f}% of {their(team.members)} GPU time in collectives", None, evidence)
    return _Waiting("much of the time on collectives: the links are busy, while the GPUs do little", None, evidence)


def _traffic(team: Team) -> tuple[bool, list[Evidence]]:
    seconds = team.scene.window_s
    ports = [(port, rate) for port in team.ports if (rate := team.port_rate(port, seconds)) is not None]
    devices = [device for each in team.members if (device := team.device(each))]
    nvlink = mean(each.nvlink_bytes_per_s for each in devices)
    pcie = mean(
        min(gpu.pcie_tx_bytes_per_s or 0, gpu.pcie_rx_bytes_per_s or 0) for each in devices for gpu in each.gpus
    )
    tcp = total(team.mean(each, "exchange_bytes_per_s") for each in team.members)
    busy = (
        any(8 * rate >= _BUSY_PORT_SHARE * (port.speed_bits_per_s or 100e9) for port, rate in ports)
        or (tcp or 0) >= _BUSY_TCP_BYTES_PER_S
        or (
            not team.remote_count
            and ((nvlink or 0) >= _BUSY_NVLINK_BYTES_PER_S or (pcie or 0) >= _BUSY_PCIE_BYTES_PER_S)
        )
        or (not team.remote_count and all((each.collective_pct or 0) >= _LEAST_PCT for each in team.members))
    )
    return busy, [
        *figure("busiest RDMA port", max((rate for _, rate in ports), default=None), "bytes_per_s"),
        *figure("NVLink traffic of each GPU", nvlink or None, "bytes_per_s"),
        *figure("TCP to other hosts", tcp or None, "bytes_per_s"),
    ]
