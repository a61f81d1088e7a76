"""Each job's traffic. No counter tells RDMA bytes by process, so a job is credited only with ports it has to itself."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence, Set

from mltop.analysis.network.links import OwnRates
from mltop.model.arithmetic import whole
from mltop.model.job import Job
from mltop.model.link import Link, LinkUser
from mltop.model.process import Process
from mltop.model.rank_groups import rank_order


def find_jobs(processes: Sequence[Process], links: Sequence[Link], own: OwnRates) -> tuple[Job, ...]:
    families: defaultdict[str | int, list[Process]] = defaultdict(list)
    for process in processes:
        families[process.job or process.pid].append(process)
    ports = [link for link in links if link.rdma]
    # Without a port, only its ranks or its peers make a job of a process.
    candidates = (each for each in families.values() if ports or each[0].job or each[0].tcp_peers or each[0].workers)
    return tuple(job for family in candidates if (job := _job(family, ports, own)))


def describe_user(user: LinkUser) -> str:
    if user.kernel:
        return f"the kernel's {user.name}"
    return "a process that is not visible here" if user.pid is None else f"{user.name or 'PID'} {user.pid}"


def _job(family: list[Process], links: Sequence[Link], own: OwnRates) -> Job | None:
    working = sorted((each for each in family if each.role != "launcher"), key=rank_order)
    everyone = [each for process in family for each in (process, *process.workers)]
    pids = {each.pid for each in everyone}
    ports = [link for link in links if _holds(link, everyone, pids)]
    reaches_out = any(not peer.local for each in everyone for peer in each.tcp_peers or ())
    if not working or not (family[0].job or ports or reaches_out):
        return None
    # The second port of a card is often not cabled.
    ports = [port for port in ports if port.state in ("up", None) or port.troubles] or ports
    obstacle = next(filter(None, (_obstacle(port, pids) for port in ports)), None)
    if not ports and links and any(each.rdma_devices is None for each in working):
        obstacle = (
            None if all(link.users_complete for link in links) else "Its RDMA devices are unknown. Run mltop with sudo."
        )
    working_pids = tuple(each.pid for each in working)
    return Job(
        id=family[0].job,
        pids=working_pids,
        ports=tuple(port.name for port in ports),
        rdma_tx_bytes_per_s=None if obstacle else whole(own["tx"].get(port.name) for port in ports),
        rdma_rx_bytes_per_s=None if obstacle else whole(own["rx"].get(port.name) for port in ports),
        rdma_detail=obstacle,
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


def _obstacle(port: Link, pids: Collection[int]) -> str | None:
    if others := [user for user in port.users or () if user.pid not in pids]:
        more = f" and {len(others) - 1} more" if others[1:] else ""
        return (
            f"It shares {port.name} with {describe_user(others[0])}{more}, so only the whole port's traffic is known."
        )
    if not port.users_complete:
        return f"Others may use {port.name} unseen: ruling that out takes the right to read every process on the host."
    return f"{port.name}: {port.detail}" if port.detail else None


def _remote_tcp(processes: Iterable[Process], working: Set[int], field: str) -> float | None:
    """Unknown where a working process's rate is. That of a launcher or a worker may be missing."""
    rates = ((each.pid, getattr(each, field)) for each in processes)
    return whole(rate for pid, rate in rates if rate is not None or pid in working)
