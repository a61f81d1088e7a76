"""The GPUs and the host over time."""

from collections.abc import Hashable
from operator import methodcaller

from mltop.analysis.run.account import Account
from mltop.model.run import Run
from mltop.model.units import byte_rate, percent, size
from mltop.outputs.html.axis import Axis
from mltop.outputs.html.graph import Graphs, Series
from mltop.outputs.html.markup import Content, clip, tag
from mltop.outputs.html.parts import Form, known, left_out, note, section

_MOST_GPUS, _COLOURS = 16, 8


def mean_of(key: Hashable, name: str = "", colour: int = 0) -> Series:
    dashed = " dashed" * (colour >= _COLOURS)
    return Series(name, f"s{colour % _COLOURS}{dashed}", methodcaller("mean", key))


def node_section(account: Account, run: Run, axis: Axis) -> Content:
    graphs, last = Graphs(axis, account.buckets.all, run.findings), account.last
    indices = sorted({gpu.index for snapshot in (account.last_with_job, last) for gpu in snapshot.gpus})

    def of_gpus(title: str, field: str, form: Form = percent, limit: float | None = 100) -> Content:
        series = [mean_of((each, field), clip(f"#{each}", 8), at) for at, each in enumerate(indices[:_MOST_GPUS])]
        return graphs.lines(title, series, form, limit)

    def highest(field: str) -> float | None:
        return max((known(getattr(gpu, field)) or 0 for gpu in last.gpus), default=None)

    def traffic(title: str, kind: str) -> Content:
        series = [mean_of(f"{kind}_tx_bytes_per_s", "sent"), mean_of(f"{kind}_rx_bytes_per_s", "received", 1)]
        return graphs.lines(title, series, byte_rate)

    figures = [
        of_gpus("GPU utilization", "util_pct"),
        of_gpus("SM activity", "sm_active_pct"),
        of_gpus("Tensor activity", "tensor_active_pct"),
        of_gpus("DRAM activity", "dram_active_pct"),
        of_gpus("GPU memory", "memory_used_bytes", size, highest("memory_total_bytes")),
        of_gpus("GPU power", "power_w", "{:.0f} W".format, highest("power_limit_w")),
        traffic("RDMA", "rdma"),
        traffic("Network", "network"),
        graphs.lines("CPU", [mean_of("cpu_pct")], percent, 100),
        graphs.lines("Host memory", [mean_of("memory_used_bytes")], size, last.host.memory_total_bytes),
    ]
    if not any(figures):
        return None
    marked = "A band along the top marks a finding. " * any(each.severity != "info" for each in run.findings)
    return section(
        "graphs",
        "GPUs and host" if indices else "Host",
        note(f"{marked}A blank is a time without figures."),
        tag("div", figures, class_="graphs"),
        left_out(indices, _MOST_GPUS, "GPU"),
    )
