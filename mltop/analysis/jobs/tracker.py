"""The entry point of this package: decides which processes are listed, and which job and rank each belongs to."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from mltop.analysis.jobs.attachment import Attachment
from mltop.analysis.jobs.environment import Membership, Memberships, parse_number
from mltop.analysis.jobs.launchers import LauncherTracker
from mltop.analysis.jobs.memberships import find_memberships, start_order
from mltop.analysis.jobs.missing_ranks import RankHistory
from mltop.analysis.jobs.read_ranks import ReadRanks
from mltop.analysis.jobs.server_commands import ServerCommands
from mltop.analysis.jobs.servers import ServerTracker, with_server_memberships
from mltop.analysis.selection import SlurmScope
from mltop.model.job import Master
from mltop.model.process import GpuUse, Process
from mltop.model.readings import ProcessReading, Readings


class JobTracker:
    """Groups one host's processes into jobs, and remembers their ranks and launchers from tick to tick."""

    def __init__(
        self, loader_names: Collection[str], attachment: Attachment, slurm: SlurmScope | None, servers: ServerCommands
    ) -> None:
        self._servers = ServerTracker(servers)
        self._loader_names = loader_names
        self._attachment = attachment
        self._slurm = slurm
        self._ranks = RankHistory()
        self.read_ranks = ReadRanks()
        self._launchers = LauncherTracker()
        self.masters: dict[str, Master] = {}  # by job, as of the last update

    def update(
        self, readings: Readings, processes: Mapping[int, ProcessReading], uses: Mapping[int, list[GpuUse]]
    ) -> tuple[tuple[Process, ...], dict[str, tuple[int, ...]]]:
        """Return the processes to list, with their job, rank, role and workers, and each job's missing ranks.

        `processes` are those of the `readings` with their rates filled in. They and the GPU `uses` are keyed by PID.
        """
        if readings.processes is None:
            return (), {}
        ml_pids = {pid for pid, reading in processes.items() if reading.process.framework or pid in uses}
        if self._slurm:
            ml_pids = {pid for pid in ml_pids if self._slurm.includes(processes[pid])}
        self._attachment.update(processes, ml_pids)
        listed = {
            pid: replace(processes[pid].process, gpus=tuple(uses.get(pid, ())))
            for pid in ml_pids | self._attachment.members
        }
        processes = self.read_ranks.with_masters(processes)
        servers = self._servers.update(readings, processes, listed)
        others = {pid: each for pid, each in listed.items() if pid not in servers}
        listed |= servers
        memberships = find_memberships(processes, others, self._loader_names, readings.hostname)
        memberships = self._ranks.keep_inferred_ranks(processes, memberships)
        memberships = self.read_ranks.correct(processes, memberships, readings.hostname)
        memberships = with_server_memberships(servers, processes, memberships)
        self.masters = {each.job: each.master for pid in listed if (each := memberships[pid]) and each.master}

        trainers = self._fold_workers(processes, listed, memberships)
        launched_jobs = self._launchers.update(processes, trainers, memberships, readings.time)
        launchers = [
            replace(trainers.pop(pid, processes[pid].process), role="launcher", job=job)
            for pid, job in launched_jobs.items()
            if pid not in servers
        ]
        members = _assign_ranks([trainers[pid] for pid in sorted(trainers)], memberships)
        grouped = tuple(sorted(launchers + members, key=lambda process: process.pid))
        self._attachment.add_servers(grouped)
        multi_node = {each.job for each in grouped if each.job and _has_remote_ranks(processes[each.pid], readings)}
        return grouped, self._ranks.find_missing(processes, memberships, members, multi_node)

    def _fold_workers(
        self, readings: Mapping[int, ProcessReading], listed: Mapping[int, Process], memberships: Memberships
    ) -> dict[int, Process]:
        """Return the top-level processes by PID, with their `workers`. One that `--pid` asked for is never folded."""
        trainers: dict[int, Process] = {}
        workers: defaultdict[int, list[Process]] = defaultdict(list)
        for pid in sorted(listed, key=lambda pid: len(readings[pid].ancestors)):
            process = listed[pid]
            parent = next(filter(None, map(trainers.get, readings[pid].ancestors)), None)
            loader = process.name in self._loader_names or readings[pid].has_loader_signals
            inherits = parent and memberships[pid] == memberships[parent.pid] and (memberships[pid] or parent.on_gpu)
            if process.server:
                trainers[pid] = process
            elif parent and not process.on_gpu and pid not in self._attachment.asked and (loader or inherits):
                workers[parent.pid].append(replace(process, role="loader" if loader else "subprocess"))
            else:
                trainers[pid] = replace(process, role="loader") if loader else process
        for pid, folded in workers.items():
            trainers[pid] = replace(trainers[pid], workers=tuple(sorted(folded, key=lambda worker: worker.pid)))
        return trainers


def _assign_ranks(processes: Collection[Process], memberships: Memberships) -> list[Process]:
    """Return the processes with their job, rank and role filled in."""
    numbered = _number_by_start(processes, memberships)
    return [
        replace(
            process,
            job=membership.job,
            rank=membership.rank,
            rank_inferred=membership.inferred,
            world_size=membership.world_size,
            role=process.role or membership.role,
        )
        if (membership := numbered.get(process.pid, memberships[process.pid]))
        else process
        for process in processes
    ]


def _number_by_start(processes: Iterable[Process], memberships: Memberships) -> dict[int, Membership]:
    """Return ranks in order of start for the members of jobs that declare none, if all of them are on this host."""
    peers: defaultdict[tuple[str, str | None], list[tuple[int, Membership]]] = defaultdict(list)
    for process in sorted((each for each in processes if memberships[each.pid]), key=start_order):
        if (membership := memberships[process.pid]) and not process.role:
            peers[membership.job, membership.role].append((process.pid, membership))
    return {
        pid: membership._replace(rank=rank, inferred=True)
        for members in peers.values()
        if all(membership.rank is None for _, membership in members)
        for rank, (pid, membership) in enumerate(members)
        if len(members) == membership.world_size or (membership.one_host and len(members) > 1)
    }


def _has_remote_ranks(reading: ProcessReading, readings: Readings) -> bool:
    """Return True if another host has connected to this process at its MASTER_PORT."""
    port = parse_number(reading.environment.get("MASTER_PORT"))
    tcp = readings.connections.get(reading.process.key)
    sockets = tcp.sockets.values() if tcp and tcp.sockets else ()
    return any(each.own_port == port and not each.local for each in sockets)
