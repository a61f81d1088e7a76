"""The graphs of the whole host, most telling first."""

from mltop.model.arithmetic import mean, total
from mltop.model.gpu import Gpu
from mltop.model.snapshot import Snapshot
from mltop.model.units import byte_rate, percent, size
from mltop.tui.widgets.graph import Graph


def overview_graphs(snapshot: Snapshot) -> list[Graph]:
    def answering(moment: Snapshot) -> list[Gpu]:
        return [gpu for gpu in moment.gpus if gpu.state == "ok"]

    host = snapshot.host
    ports = [link for link in snapshot.links if link.rdma]
    line_rate = total(link.speed_bits_per_s and link.speed_bits_per_s / 8 for link in ports if link.state == "up")
    gpu_memory = total(gpu.memory_total_bytes for gpu in snapshot.gpus)
    graphs = [
        Graph("GPU UTIL", lambda now: mean(gpu.util_pct for gpu in answering(now)), percent, "good", 100),
        Graph("SM", lambda now: mean(gpu.sm_active_pct for gpu in answering(now)), percent, "accent", 100),
        Graph(
            "GPU MEM", lambda now: total(gpu.memory_used_bytes for gpu in now.gpus), size, "memory", gpu_memory, 2**30
        ),
        Graph("CPU", lambda now: now.host.cpu_pct, percent, "power", 100),
        Graph("RDMA TX", lambda now: now.host.rdma_tx_bytes_per_s, byte_rate, "traffic", line_rate, 1e9),
        Graph("RAM", lambda now: now.host.memory_used_bytes, size, "memory", host.memory_total_bytes),
        Graph("IP RX", lambda now: now.host.network_rx_bytes_per_s, byte_rate, "traffic", floor=1e6),
    ]
    # The host's own graphs are always there, so that the layout does not jump when the first rates arrive.
    always = ("CPU", "RAM", "IP RX", *(("RDMA TX",) if ports else ()))
    shown = [graph for graph in graphs if graph.title in always or graph.figure(snapshot) is not None][:5]
    return [graph._replace(name=f"host {graph.title}") for graph in shown]
