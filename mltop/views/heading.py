"""The host in one line."""

from collections import Counter

from mltop.model.snapshot import Snapshot
from mltop.model.units import gib, percent
from mltop.views.figures import pair, show
from mltop.views.gpu_table import short_name
from mltop.views.lines import Line, dim, plain

SIMULATED: Line = [(" SIMULATED ", "badge")]


def describe_host(snapshot: Snapshot) -> list[Line]:
    """Return the host's name, CPU use and memory use, the most important first."""
    host = snapshot.host
    form = gib if (host.memory_total_bytes or 0) < 100 * 2**30 else lambda count: f"{count / 2**30:.0f}"
    return [
        [(host.name, "bold")],
        [("CPU ", "dim"), *show(host.cpu_pct, percent)],
        [("RAM ", "dim"), *pair(host.memory_used_bytes, host.memory_total_bytes, form), (" GiB", "dim")],
    ]


def describe_gpus(snapshot: Snapshot) -> list[Line]:
    models = Counter(short_name(gpu) for gpu in snapshot.gpus if gpu.name)
    drivers = dict.fromkeys(gpu.driver_version for gpu in snapshot.gpus if gpu.driver_version)
    return [
        plain(", ".join(f"{count}× {name}" for name, count in models.items())) if models else [],
        dim(f"driver {', '.join(drivers)}") if drivers else [],
    ]
