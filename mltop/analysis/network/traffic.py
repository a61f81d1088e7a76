"""Sums each job's traffic. No counter tells RDMA bytes by process, so a job gets only the ports it has to itself."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence, Set

from mltop.analysis.network.links import OwnRates
from mltop.model.arithmetic import whole
from mltop.model.job import Job
from mltop.model.link import Link, LinkUser
from mltop.model.process import Process
from mltop.model.rank_groups import rank_order


def find_jobs(processes: Sequence[Process], links: Sequence[Link], own: OwnRates) -> tuple[Job, ...]:
    """Return a Job for each job id, with all its roles and its launcher, and for each lone process on the network."""
    by_job: defaultdict[str | int, list[Process]] = defaultdict(list)
    for process in processes:
        by_job[process.job or process.pid].append(process)
    ports = [link for link in links if link.rdma]
    # On a host without RDMA, a lone process can only be a job through its TCP peers or its workers'.
    candidates = (each for each in by_job.values() if ports or each[0].job or each[0].tcp_peers or each[0].workers)
    return tuple(job for members in candidates if (job := _job(members, ports, own)))


def describe_user(user: LinkUser) -> str:
    if user.kernel:
        return f"the kernel's {user.name}"
    return "a process that is not visible here" if user.pid is None else f"{user.name or 'PID'} {user.pid}"


def _job(members: list[Process], links: Sequence[Link], own: OwnRates) -> Job | None:
    working = sorted((each for each in members if each.role != "launcher"), key=rank_order)
    everyone = [each for process in members for each in (process, *process.workers)]
    pids = {each.pid for each in everyone}
    ports = [link for link in links if _holds(link, everyone, pids)]
    has_remote_peers = any(not peer.local for each in everyone for peer in each.tcp_peers or ())
    if not working or not (members[0].job or ports or has_remote_peers):
        return None
    # The second port of a card is often not cabled.
    ports = [port for port in ports if port.state in ("up", None) or port.troubles] or ports
    detail = next(filter(None, (_why_not_credited(port, pids) for port in ports)), None)
    devices_unknown = not ports and any(each.rdma_devices is None for each in working)
    if devices_unknown and not all(link.users_complete for link in links):
        detail = "Its RDMA devices are unknown. Run mltop with sudo."
    working_pids = tuple(each.pid for each in working)
    return Job(
        id=members[0].job,
        pids=working_pids,
        ports=tuple(port.name for port in ports),
        rdma_tx_bytes_per_s=None if detail else whole(own["tx"].get(port.name) for port in ports),
        rdma_rx_bytes_per_s=None if detail else whole(own["rx"].get(port.name) for port in ports),
        rdma_detail=detail,
        remote_tcp_tx_bytes_per_s=_remote_tcp(everyone, set(working_pids), "remote_tcp_tx_bytes_per_s"),
        remote_tcp_rx_bytes_per_s=_remote_tcp(everyone, set(working_pids), "remote_tcp_rx_bytes_per_s"),
    )


def _holds(port: Link, processes: Iterable[Process], pids: Collection[int]) -> bool:
    users = port.users or ()
    if any(user.pid in pids for user in users):
        return True
    if port.users_complete and all(user.pid or user.kernel for user in users):
        return False
    return any(port.device in (each.rdma_devices or ()) for each in processes)


def _why_not_credited(port: Link, pids: Collection[int]) -> str | None:
    if others := [user for user in port.users or () if user.pid not in pids]:
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        return (
            f"It shares {port.name} with {describe_user(others[0])}{more}, so only the whole port's traffic is known."
        )
    if not port.users_complete:
        return (
            f"Others may use {port.name} too. To rule that out, mltop must be able to read every process on the host."
        )
    return f"{port.name}: {port.detail}" if port.detail else None


def _remote_tcp(processes: Iterable[Process], working: Set[int], field: str) -> float | None:
    """Return the sum of a rate. It is unknown if a working process lacks it, while a launcher or a worker may."""
    rates = ((each.pid, getattr(each, field)) for each in processes)
    return whole(rate for pid, rate in rates if rate is not None or pid in working)
