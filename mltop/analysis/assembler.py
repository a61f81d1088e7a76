"""One tick's readings as a Snapshot, without profiles."""

from collections.abc import Mapping

from msgspec.structs import replace

from mltop.analysis.attachment import Attachment
from mltop.analysis.gpus import join_gpus
from mltop.analysis.jobs import arrange
from mltop.analysis.network.connections import Connections
from mltop.analysis.network.links import Links, host_rate
from mltop.analysis.network.traffic import find_jobs
from mltop.analysis.rates import Count, Rates, rounded
from mltop.analysis.rulebook import Rulebook
from mltop.model.link import Link
from mltop.model.process import GpuUse, Process, ProcessKey
from mltop.model.readings import ProcessReading, Readings
from mltop.model.snapshot import Host, Snapshot


class Assembler:
    """Remembers earlier counters, and nothing else."""

    def __init__(self, rulebook: Rulebook, attachment: Attachment) -> None:
        self._rulebook = rulebook
        self._attachment = attachment
        self._links = Links()
        self._connections = Connections()
        self._process_rates: Rates[tuple[ProcessKey, str | int]] = Rates()
        self._host_cpu: Rates[str] = Rates()
        self._previous_now: float | None = None

    def assemble(self, readings: Readings) -> Snapshot:
        self._connections.update(readings.connections)
        tcp_detail = next((source.detail for source in readings.sources if source.name == "tcp"), None)
        processes = self._with_rates(readings.processes or (), tcp_detail)
        gpus, uses = join_gpus(readings, processes)
        links = self._links.update(readings, gpus)
        listed = () if readings.processes is None else self._processes(processes, uses, readings.hostname)
        interval_s = 0 if self._previous_now is None else readings.now - self._previous_now
        self._previous_now = readings.now
        return Snapshot(
            time=readings.time,
            interval_s=round(interval_s, 3),
            simulated=readings.simulated,
            host=self._host(readings, links),
            gpus=gpus,
            processes=listed,
            links=links,
            jobs=find_jobs(listed, links),
            sources=readings.sources,
        )

    def _with_rates(self, readings: tuple[ProcessReading, ...], tcp_detail: str | None) -> dict[int, ProcessReading]:
        counts: dict[tuple[ProcessKey, str | int], Count] = {}
        for each in readings:
            totals: dict[str | int, float | None] = {
                "cpu": each.cpu_s,
                "disk": each.disk_read_bytes,
                "read": each.read_bytes,
            }
            totals |= {thread.thread.tid: thread.cpu_s for thread in each.threads or ()}
            counts |= {(each.process.key, name): Count(count, each.read_at) for name, count in totals.items()}
        rates = self._process_rates.update(counts)

        def with_rates(reading: ProcessReading) -> Process:
            key = reading.process.key
            threads = (each.thread for each in reading.threads or ())
            return replace(
                self._connections.attach(reading.process, tcp_detail),
                cpu_pct=rounded(rates[key, "cpu"], 100),
                disk_read_bytes_per_s=rounded(rates[key, "disk"]),
                read_bytes_per_s=rounded(rates[key, "read"]),
                threads=tuple(replace(each, cpu_pct=rounded(rates[key, each.tid], 100)) for each in threads) or None,
            )

        return {each.process.pid: replace(each, process=with_rates(each)) for each in readings}

    def _processes(
        self, readings: Mapping[int, ProcessReading], uses: Mapping[int, list[GpuUse]], hostname: str
    ) -> tuple[Process, ...]:
        ml_pids = {pid for pid, reading in readings.items() if reading.process.framework or pid in uses}
        self._attachment.update(readings, ml_pids)
        listed = {
            pid: replace(readings[pid].process, gpus=tuple(uses.get(pid, ())))
            for pid in ml_pids | self._attachment.members
        }
        return arrange(readings, listed, self._attachment.asked, self._rulebook.loader_names, hostname)

    def _host(self, readings: Readings, links: tuple[Link, ...]) -> Host:
        host = Host(
            name=readings.hostname,
            network_tx_bytes_per_s=host_rate(links, "tx", rdma=False),
            network_rx_bytes_per_s=host_rate(links, "rx", rdma=False),
            rdma_tx_bytes_per_s=host_rate(links, "tx", rdma=True),
            rdma_rx_bytes_per_s=host_rate(links, "rx", rdma=True),
        )
        if (reading := readings.host) is None:
            return host
        busy = self._host_cpu.update({"busy": Count(reading.cpu_busy_s, reading.cpu_total_s)})["busy"]
        return replace(
            host,
            cpu_pct=rounded(busy and min(busy, 1), 100),
            cpu_count=reading.cpu_count,
            memory_used_bytes=reading.memory_used_bytes,
            memory_total_bytes=reading.memory_total_bytes,
        )
