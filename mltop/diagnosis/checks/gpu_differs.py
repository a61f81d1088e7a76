"""A GPU that is set up or behaves unlike the job's other GPUs."""

from collections import defaultdict
from collections.abc import Iterator

from mltop.diagnosis.candidate import Candidate
from mltop.diagnosis.job import JobContext
from mltop.diagnosis.kind import Kind, Symptom
from mltop.diagnosis.signals.odd_hardware import FEWEST_COMPARED, LOWER_PCT, Property, report_odd_parts
from mltop.model.gpu import BUSY_PCT, Gpu

_HOTTER_C = 15


def _if_busy(gpu: Gpu, value: float | None) -> float | None:
    """Return the value only under load: an idle GPU cools down, and slows its memory and its PCIe link."""
    return value if (gpu.util_pct or 0) >= BUSY_PCT else None


_PROPERTIES: tuple[Property[Gpu], ...] = (
    Property(
        "power limit",
        "w",
        lambda gpu: gpu.power_limit_w,
        "{:.0f} W".format,
        "It will run slower under full load. An admin sets the limit with: nvidia-smi -pl WATTS -i INDEX",
    ),
    Property(
        "PCIe width",
        "count",
        lambda gpu: _if_busy(gpu, gpu.pcie_width),
        "x{:.0f}".format,
        "Copies and network traffic are slower for it. Have an admin reseat the card, or leave that host out.",
    ),
    Property(
        "memory clock",
        "mhz",
        lambda gpu: _if_busy(gpu, gpu.memory_clock_mhz),
        "{:.0f} MHz".format,
        "Look for locked clocks: nvidia-smi -q -d CLOCK",
    ),
    Property(
        "temperature",
        "c",
        lambda gpu: _if_busy(gpu, gpu.temperature_c),
        "{:.0f} C".format,
        "It will be the first to slow down. Have its cooling checked.",
        is_odd=lambda own, usual: own >= usual + _HOTTER_C,
        severity="info",
    ),
)


def check(job: JobContext) -> Iterator[Candidate]:
    gpus = {(rank.host, gpu.index): gpu for rank in job.ranks for gpu in rank.gpus if gpu.state == "ok"}
    if len(gpus) < FEWEST_COMPARED:
        return
    # A GPU that already has a finding of its own needs no second one.
    named = {(each.host, index) for each in job.findings if each.kind.startswith("gpu_") for index in each.gpus}
    models: defaultdict[str | None, list[tuple[str, Gpu]]] = defaultdict(list)
    for (host, index), gpu in gpus.items():
        if (host, index) not in named:
            models[gpu.name].append((host, gpu))
    for prop in _PROPERTIES:
        yield from report_odd_parts(job, KIND, prop, models.values())


KIND = Kind(
    name="gpu_differs",
    order=60,
    when=f"A GPU's power limit, PCIe width or memory clock is {LOWER_PCT}% below that of the job's other GPUs of its "
    f"model, or it is {_HOTTER_C} °C hotter (`info`). It takes {FEWEST_COMPARED} GPUs.",
    cure="Have an admin set it like the others, or reseat it.",
    check_job=check,
    explains=(Symptom.WAITING,),
    evidence_on="gpu",
)
