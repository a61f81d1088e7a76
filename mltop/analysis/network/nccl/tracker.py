"""Puts what is known of NCCL into a snapshot's processes."""

from collections.abc import Mapping

from msgspec.structs import replace

from mltop.analysis.network.nccl.collectives import CallWindow, Share, collective_share
from mltop.analysis.network.nccl.transport import Transport, TransportDebouncer, from_evidence, from_log
from mltop.model.job import Job
from mltop.model.nccl import NcclLog, NcclReading
from mltop.model.process import Process, ProcessKey
from mltop.model.snapshot import Snapshot


class NcclTracker:
    def __init__(self) -> None:
        self.readings: Mapping[ProcessKey, NcclReading] = {}
        self._windows: dict[ProcessKey, CallWindow] = {}
        self._debouncers: dict[ProcessKey, TransportDebouncer] = {}

    def add(self, readings: Mapping[ProcessKey, NcclReading]) -> None:
        self.readings = readings
        self._windows = {key: self._windows.get(key) or CallWindow() for key in readings}
        self._debouncers = {key: self._debouncers.get(key) or TransportDebouncer() for key in readings}
        for key, reading in readings.items():
            self._windows[key].add(reading.inspector)

    def attach(self, snapshot: Snapshot, gpu_mapped: Mapping[ProcessKey, bool | None]) -> tuple[Process, ...]:
        jobs = {pid: job for job in snapshot.jobs for pid in job.pids}
        listed = {process.pid: process for process in snapshot.processes}

        def complete(process: Process) -> Process:
            inspected, process = Share(), replace(process, gpu_mapped=gpu_mapped.get(process.key))
            if reading := self.readings.get(process.key):
                job = jobs.get(process.pid)
                ranks = [listed[pid] for pid in job.pids if pid in listed] if job else [process]
                transport = self._transport(process, job, ranks, snapshot)
                collectives, detail, inspected = self._windows[process.key].summarize(snapshot.time.timestamp())
                log = reading.log or NcclLog()
                nccl = replace(
                    reading.nccl,
                    version=reading.nccl.version or log.version,
                    transport=transport.name,
                    transport_source=transport.source,
                    transport_detail=transport.detail,
                    ports=transport.ports,
                    gpu_direct=log.gpu_direct,
                    warnings=log.warnings,
                    collectives=collectives,
                    collectives_detail=detail,
                )
                process = replace(process, nccl=nccl)
            elif process.rank is None:
                return process
            share = collective_share(process, inspected, on_gpu=bool(process.gpu_mapped))
            return replace(
                process, collective_pct=share.pct, collective_source=share.source, collective_detail=share.detail
            )

        return tuple(map(complete, snapshot.processes))

    def _transport(self, process: Process, job: Job | None, ranks: list[Process], snapshot: Snapshot) -> Transport:
        reading = self.readings[process.key]
        namespaces = {self.readings[each.key].network_namespace for each in ranks if each.key in self.readings}
        single_host = len(namespaces) == 1 and len(job.pids if job else ranks) >= (process.world_size or float("inf"))
        if reading.log and (logged := from_log(reading.log, single_host=single_host)):
            return logged
        seen = from_evidence(process, reading.nccl.settings or {}, job, ranks, snapshot.links, single_host=single_host)
        transport = self._debouncers[process.key].update(seen)
        if transport.name == "local" or process.role == "launcher" or not reading.log_detail:
            return transport
        return transport._replace(detail=f"{transport.detail} {reading.log_detail}")
