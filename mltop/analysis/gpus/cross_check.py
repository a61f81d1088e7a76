"""Compares our figures with nvidia-smi's."""

from collections.abc import Iterator, Mapping, Sequence

from mltop.model.checkup import Check
from mltop.model.gpu import Gpu

# The two are read a moment apart, so changing figures get a tolerance: an amount, plus a share of their limit.
_TOLERANCES: dict[str, tuple[float, float, str]] = {
    "memory_total_bytes": (2**20, 0, ""),
    "memory_used_bytes": (2**21, 0.02, "memory_total_bytes"),
    "util_pct": (25, 0, ""),
    "memory_util_pct": (25, 0, ""),
    "temperature_c": (5, 0, ""),
    "fan_pct": (10, 0, ""),
    "power_w": (5, 0.2, "power_limit_w"),
    "sm_clock_mhz": (1, 0.2, "sm_clock_max_mhz"),
    "memory_clock_mhz": (1, 0.2, "memory_clock_max_mhz"),
}


def cross_check(gpus: Sequence[Gpu], theirs: Mapping[str, Mapping[str, float | None]]) -> Iterator[Check]:
    ours = [gpu for gpu in gpus if gpu.vendor == "nvidia"]
    if len(ours) != len(theirs):
        yield Check("GPU count", "differs", f"mltop sees {len(ours)} and nvidia-smi {len(theirs)}.")
    for gpu in ours:
        if gpu.state != "ok":
            yield Check(f"GPU {gpu.index}", "unavailable", f"Not compared, because it is {gpu.state}.")
            continue
        figures = theirs.get(gpu.uuid or "") or theirs.get(str(gpu.index))
        if figures is None:
            yield Check(f"GPU {gpu.index}", "differs", "nvidia-smi lists no GPU with its UUID.")
            continue
        compared = {
            field: value
            for field, value in figures.items()
            if not (gpu.memory_unified and field.startswith(("memory_", "pcie_")))
            and (value, getattr(gpu, field)) != (None, None)
        }
        differences = [
            f"{field} is {_number(getattr(gpu, field))} here and {_number(value)} there"
            for field, value in compared.items()
            if not _agrees(gpu, field, value)
        ]
        if differences:
            advice = "A changing load can explain this; if it stays so, please report it."
            yield Check(f"GPU {gpu.index}", "differs", f"{'; '.join(differences)}. {advice}")
        elif compared:
            agreed = f"All {len(compared)} figures agree." if len(compared) > 1 else "Its one figure agrees."
            yield Check(f"GPU {gpu.index}", "ok", agreed)
        else:
            yield Check(f"GPU {gpu.index}", "unavailable", "Neither has any figure for it.")


def _agrees(gpu: Gpu, field: str, theirs: float | None) -> bool:
    ours = getattr(gpu, field)
    if ours is None or theirs is None:
        return False
    amount, share, limit = _TOLERANCES.get(field, (1, 0, ""))
    return bool(abs(ours - theirs) <= amount + share * (getattr(gpu, limit, None) or 0))


def _number(value: float | None) -> str:
    return "unknown" if value is None else f"{value:,.0f}"
