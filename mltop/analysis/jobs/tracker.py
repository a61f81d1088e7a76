"""The entry point of this package: decides which processes are listed, and which job and rank each belongs to."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from mltop.analysis.jobs.attachment import Attachment
from mltop.analysis.jobs.environment import parse_number
from mltop.analysis.jobs.grouping import assign_ranks, fold_workers
from mltop.analysis.jobs.launchers import LauncherTracker
from mltop.analysis.jobs.memberships import find_memberships
from mltop.analysis.jobs.missing_ranks import RankHistory
from mltop.analysis.selection import SlurmScope
from mltop.model.job import Master
from mltop.model.process import GpuUse, Process
from mltop.model.readings import ProcessReading, Readings


class JobTracker:
    """Groups one host's processes into jobs, and remembers their ranks and launchers from tick to tick."""

    def __init__(self, loader_names: Collection[str], attachment: Attachment, slurm: SlurmScope | None) -> None:
        self._loader_names = loader_names
        self._attachment = attachment
        self._slurm = slurm
        self._ranks = RankHistory()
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
        memberships = find_memberships(processes, listed, self._loader_names, readings.hostname)
        memberships = self._ranks.keep_inferred_ranks(processes, memberships)
        self.masters = {each.job: each.master for pid in listed if (each := memberships[pid]) and each.master}

        trainers = fold_workers(processes, listed, memberships, self._attachment.asked, self._loader_names)
        launched_jobs = self._launchers.update(processes, trainers, memberships, readings.time)
        launchers = [
            replace(trainers.pop(pid, processes[pid].process), role="launcher", job=job)
            for pid, job in launched_jobs.items()
        ]
        members = assign_ranks([trainers[pid] for pid in sorted(trainers)], memberships)
        grouped = tuple(sorted(launchers + members, key=lambda process: process.pid))
        multi_node = {each.job for each in grouped if each.job and _has_remote_ranks(processes[each.pid], readings)}
        return grouped, self._ranks.find_missing(processes, memberships, members, multi_node)


def _has_remote_ranks(reading: ProcessReading, readings: Readings) -> bool:
    """Return True if another host has connected to this process at its MASTER_PORT."""
    port = parse_number(reading.environment.get("MASTER_PORT"))
    tcp = readings.connections.get(reading.process.key)
    sockets = tcp.sockets.values() if tcp and tcp.sockets else ()
    return any(each.own_port == port and not each.local for each in sockets)
