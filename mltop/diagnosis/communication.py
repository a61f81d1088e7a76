"""When every rank waits: `communication_bound`, or a `straggler` on another node."""

from collections.abc import Iterator
from typing import NamedTuple

from mltop.diagnosis.device import figure, together
from mltop.diagnosis.peers import blocked_in_backward
from mltop.diagnosis.team import Suspect, Team
from mltop.diagnosis.words import at, name, subject, their
from mltop.model.arithmetic import mean, total
from mltop.model.finding import Evidence
from mltop.model.profile import PAUSES, Op
from mltop.model.shares import DEVICE_WAITS, MODEL, lower_bound, recurring_share, share, top_op
from mltop.model.units import plural

_LEAST_PCT, _LEAST_HIDDEN_PCT = 40, 50
_BUSY_GLOO_PCT, _LEAST_MOVING_PCT = 30, 30  # busy threads of gloo's show that a wait is for data, and not for a peer
# Links that carry this much are what the ranks wait for. With less, they wait for one another.
_BUSY_PORT_SHARE, _BUSY_NVLINK_BYTES_PER_S, _BUSY_PCIE_BYTES_PER_S, _BUSY_TCP_BYTES_PER_S = 0.25, 40e9, 4e9, 10e6
_BUSY_LINK_POINTS = 10  # NCCL's kernels count as SM activity, and draw power, when they move data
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
    if not team.distributed or team.unwatched_count or len(profiles) < len(team.members) or team.is_pipeline:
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
            enough = _reaches(team, lower_bound(profile, seen + hidden), least)
            enough = enough and profile.longest_stay_s < profile.window_s / 2
        else:
            enough = _reaches(
                team,
                min(lower_bound(profile, seen + hidden), 2 * recurring_share(profile, "communication")),
                _LEAST_PCT,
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
