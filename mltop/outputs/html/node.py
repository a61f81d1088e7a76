"""The GPUs and the hosts over time."""

from collections.abc import Hashable, Iterable
from operator import methodcaller

from mltop.model.run import Run
from mltop.model.units import byte_rate, percent, size
from mltop.outputs.html.axis import Axis
from mltop.outputs.html.graph import Graphs, Series
from mltop.outputs.html.markup import Content, clip, tag
from mltop.outputs.html.parts import Form, known, left_out, note, section
from mltop.recording.account.account import MOST_HOSTS_APART, SPREAD, Account

_MOST_GPUS, _COLOURS = 16, 8


def mean_of(key: Hashable, name: str = "", colour: int = 0) -> Series:
    dashed = " dashed" * (colour >= _COLOURS)
    return Series(name, f"s{colour % _COLOURS}{dashed}", methodcaller("mean", key))


def node_section(account: Account, run: Run, axis: Axis) -> Content:
    graphs, known_hosts = Graphs(axis, account.buckets.all, run.findings), (*account.last_with_job, *account.last)
    gpus = [gpu for snapshot in known_hosts for gpu in snapshot.gpus]
    indices, many = sorted({gpu.index for gpu in gpus}), len(run.hosts) > 1

    def of_hosts(field: str) -> list[Series]:
        if not many:
            return [mean_of(field)]
        if len(run.hosts) > MOST_HOSTS_APART:
            return [mean_of((each, field), each, at) for at, each in enumerate(SPREAD)]
        return [mean_of((at, field), clip(each.name, 24), at) for at, each in enumerate(run.hosts)]

    def of_gpus(title: str, field: str, form: Form = percent, limit: float | None = 100) -> Content:
        series = [mean_of((each, field), clip(f"#{each}", 8), at) for at, each in enumerate(indices[:_MOST_GPUS])]
        return graphs.lines(title, of_hosts(f"gpus.{field}") if many else series, form, limit)

    def highest(parts: Iterable[object], field: str) -> float | None:
        return max((known(getattr(each, field)) or 0 for each in parts), default=None)

    def traffic(title: str, kind: str) -> list[Content]:
        ways = {"sent": f"{kind}_tx_bytes_per_s", "received": f"{kind}_rx_bytes_per_s"}
        if many:
            return [graphs.lines(f"{title}, {way}", of_hosts(field), byte_rate) for way, field in ways.items()]
        return [graphs.lines(title, [mean_of(ways[way], way, at) for at, way in enumerate(ways)], byte_rate)]

    installed = highest((each.host for each in known_hosts), "memory_total_bytes")
    figures = [
        of_gpus("GPU utilization", "util_pct"),
        of_gpus("SM activity", "sm_active_pct"),
        of_gpus("Tensor activity", "tensor_active_pct"),
        of_gpus("DRAM activity", "dram_active_pct"),
        of_gpus("GPU memory", "memory_used_bytes", size, highest(gpus, "memory_total_bytes")),
        of_gpus("GPU power", "power_w", "{:.0f} W".format, highest(gpus, "power_limit_w")),
        *traffic("RDMA", "rdma"),
        *traffic("Network", "network"),
        graphs.lines("CPU", of_hosts("cpu_pct"), percent, 100),
        graphs.lines("Host memory", of_hosts("memory_used_bytes"), size, installed),
    ]
    if not any(figures):
        return None
    means = "A host's GPU figures are the means of its GPUs. " * bool(many and gpus)
    return section(
        "graphs",
        "Hosts over time" if many else "GPUs and host" if indices else "Host",
        note(f"{means}A blank is a time without figures."),
        tag("div", figures, class_="graphs"),
        None if many else left_out(indices, _MOST_GPUS, "GPU"),
    )
