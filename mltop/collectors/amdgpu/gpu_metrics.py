"""The binary `gpu_metrics` table. Its layouts are those of the kernel's kgd_pp_interface.h."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

# A field's values, one per link, engine or cause. The driver fills what it does not know with ones, which become None.
Table = dict[str, tuple[int | None, ...]]
_Layout = dict[str, tuple[int, str]]  # offset, and format for `struct`

_RADEON: _Layout = {
    "hotspot_c": (6, "H"),
    "memory_c": (8, "H"),
    "busy_pct": (16, "H"),
    "memory_busy_pct": (18, "H"),
    "video_pct": (20, "H"),
    "power_w": (22, "H"),
    "pcie_width": (74, "H"),
    "pcie_speed": (76, "H"),
}
_MI300: _Layout = {
    "hotspot_c": (4, "H"),
    "memory_c": (6, "H"),
    "power_w": (10, "H"),
    "busy_pct": (12, "H"),
    "memory_busy_pct": (14, "H"),
}


def _mi300(*, clock: int, pcie: int, replays: int, xgmi: int, video: tuple[int, str]) -> _Layout:
    return _MI300 | {
        "clock_ns": (clock, "Q"),
        "pcie_width": (pcie, "H"),
        "pcie_speed": (pcie + 2, "H"),
        "pcie_replays": (replays, "Q"),
        "xgmi_read_kib": (xgmi, "8Q"),
        "xgmi_write_kib": (xgmi + 64, "8Q"),
        "video_pct": video,
    }


def _video_of_partitions(offset: int, stride: int) -> tuple[int, str]:
    return offset, f"{stride - 8}x".join(["4H"] * 8)


def _residencies(offset: int, *causes: str) -> _Layout:
    return {cause: (offset + 4 * index, "I") for index, cause in enumerate(causes)}


# Counters that run while a limit holds the clocks down, with the model's name for that reason.
_RESIDENCY_REASONS = {
    "prochot": "hw_slowdown",
    "power": "sw_power_cap",
    "fast_power": "sw_power_cap",
    "slow_power": "sw_power_cap",
    "chip_heat": "sw_thermal",
    "soc_heat": "sw_thermal",
    "regulator_heat": "sw_thermal",
    "memory_heat": "sw_thermal",
}
_MI300_CAUSES = ("prochot", "power", "chip_heat", "regulator_heat", "memory_heat")
_V1_7 = {"clock": 32, "pcie": 68, "replays": 112, "xgmi": 136}

# By format, content revision and size. The throttle word of 1.4 and 1.5 is left out: the driver always writes 0 there.
# So is video activity in 2.x, whose unit differs from chip to chip.
_LAYOUTS: dict[tuple[int, int, int], _Layout] = {
    (1, 1, 96): _RADEON,
    (1, 2, 104): _RADEON,
    (1, 3, 120): _RADEON | {"throttlers": (112, "Q")},
    (1, 4, 288): _mi300(clock=32, pcie=48, replays=88, xgmi=104, video=(16, "4H")),
    (1, 5, 360): _mi300(clock=96, pcie=112, replays=152, xgmi=176, video=(16, "4H")),
    (1, 6, 1664): _mi300(clock=24, pcie=60, replays=104, xgmi=128, video=_video_of_partitions(408, 168))
    | _residencies(36, *_MI300_CAUSES),
    (1, 7, 2208): _mi300(**_V1_7, video=_video_of_partitions(440, 232)) | _residencies(44, *_MI300_CAUSES),
    (1, 8, 3872): _mi300(**_V1_7, video=_video_of_partitions(456, 440)) | _residencies(44, *_MI300_CAUSES),
    (2, 2, 128): {"throttlers": (120, "Q")},
    (2, 3, 152): {"throttlers": (120, "Q")},
    (2, 4, 168): {"throttlers": (120, "Q")},
    (3, 0, 264): {"video_pct": (44, "H")}
    | _residencies(228, "prochot", "power", "fast_power", "slow_power")
    | _residencies(248, "chip_heat", "soc_heat"),
}

# Revision 1.9 is a packed list of attributes, each after a word with its id, type and number of values.
_ATTRIBUTES = {
    0: "hotspot_c",
    1: "memory_c",
    3: "power_w",
    4: "busy_pct",
    5: "memory_busy_pct",
    8: "clock_ns",
    **dict(enumerate(_MI300_CAUSES, start=10)),
    16: "pcie_width",
    17: "pcie_speed",
    25: "pcie_replays",
    29: "xgmi_read_kib",
    30: "xgmi_write_kib",
    42: "video_pct",
}
_ATTRIBUTE_TYPES = "BBHHIIQQ"  # unsigned and signed alternate; no value that is read here is negative

_THROTTLER_REASONS = {
    **dict.fromkeys((*range(8), 56), "sw_power_cap"),
    **dict.fromkeys(range(16, 24), "board_limit"),
    **dict.fromkeys(range(32, 44), "sw_thermal"),
    **dict.fromkeys((44, 45), "hw_thermal"),
    **dict.fromkeys((46, 47), "hw_slowdown"),
    57: "reliability",
}
# RDNA 3 and 4 set this bit even when idle and cool, so it counts only on a chip that is hot.
_HOTSPOT_BIT = 36
_HOT_C = 95


class Metrics(NamedTuple):
    table: Table
    integrated: bool = False
    unknown_revision: str | None = None

    def get(self, name: str) -> int | None:
        return next(iter(self.table.get(name, ())), None)


def decode(data: bytes) -> Metrics:
    if len(data) < 4:
        return Metrics({})
    size, format_revision, content_revision = struct.unpack_from("<HBB", data)
    integrated = format_revision in (2, 3)
    try:
        if (format_revision, content_revision) == (1, 9):
            return Metrics(_attributes(data[:size]))
        layout = _LAYOUTS[format_revision, content_revision, len(data[:size])]
    except (LookupError, struct.error):
        return Metrics({}, integrated, f"{format_revision}.{content_revision}")
    return Metrics({name: _unpack(data, *field) for name, field in layout.items()}, integrated)


def video_pct(metrics: Metrics) -> float | None:
    engines = [pct for pct in metrics.table.get("video_pct", ()) if pct is not None and pct <= 100]
    return round(sum(engines) / len(engines), 1) if engines else None


def xgmi_rate(name: str, before: Metrics, now: Metrics) -> float | None:
    elapsed_ns, kib = _delta("clock_ns", before, now), _delta(name, before, now)
    return round(kib * 1024 * 1e9 / elapsed_ns, 1) if elapsed_ns and kib is not None else None


def throttle(before: Metrics, now: Metrics) -> tuple[str, ...] | None:
    if (mask := now.get("throttlers")) is not None:
        if (now.get("hotspot_c") or _HOT_C) < _HOT_C:
            mask &= ~(1 << _HOTSPOT_BIT)
        return _unique(_THROTTLER_REASONS.get(bit, hex(1 << bit)) for bit in range(64) if mask >> bit & 1)
    deltas = {cause: _delta(cause, before, now) for cause in _RESIDENCY_REASONS if now.get(cause) is not None}
    if not deltas or None in deltas.values():
        return None
    return _unique(_RESIDENCY_REASONS[cause] for cause, delta in deltas.items() if delta)


def _attributes(data: bytes) -> Table:
    (count,), offset = struct.unpack_from("<I", data, 4), 8
    table: Table = {}
    for _ in range(count):
        (word,) = struct.unpack_from("<Q", data, offset)
        format_code = f"{word & 0x3FF}{_ATTRIBUTE_TYPES[word >> 20 & 0xF]}"
        values = _unpack(data, offset + 8, format_code)
        offset += 8 + struct.calcsize(f"<{format_code}")
        if name := _ATTRIBUTES.get(word >> 10 & 0x3FF):
            table[name] = values
    return table


def _unpack(data: bytes, offset: int, format_code: str) -> tuple[int | None, ...]:
    blank = 256 ** struct.calcsize(f"<{format_code[-1]}") - 1
    return tuple(None if value == blank else value for value in struct.unpack_from(f"<{format_code}", data, offset))


def _delta(name: str, before: Metrics, now: Metrics) -> int | None:
    """Return the increase of a field's counters, summed. It is None if one went backwards, as after a reset."""
    pairs = zip(before.table.get(name, ()), now.table.get(name, ()), strict=False)
    steps = [new - old for old, new in pairs if old is not None and new is not None]
    return sum(steps) if steps and min(steps) >= 0 else None


def _unique(reasons: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reasons))
