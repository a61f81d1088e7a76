"""Finds the AMD cards under `class/drm`, and reads each one's sysfs folder."""

import errno
import math
import re
import time
from pathlib import Path
from typing import Any

from mltop.collectors.amdgpu import gpu_metrics
from mltop.collectors.amdgpu.gpu_metrics import Metrics
from mltop.collectors.pci import PCI_ADDRESS, read_lanes
from mltop.collectors.sysfs import list_names, parse_int, read_fields, read_int, read_text

Fields = dict[str, Any]  # of a `Gpu`

# Each read of an error count makes the driver question the hardware.
HEALTH_INTERVAL_S = 10

_MI300A = "74a0"
# By speed, in tenths of GT/s.
_PCIE_GENERATIONS = {25: 1, 50: 2, 80: 3, 160: 4, 320: 5, 640: 6}
# A virtual function or a sandbox always gives these errors. A reset gives EPERM or EBUSY, a dead firmware others.
_NOT_OFFERED = {errno.EINVAL, errno.EOPNOTSUPP, errno.EACCES}


def find_cards(sysfs: Path) -> dict[str, Path]:
    """Return the cards' folders by PCI address, without the connectors and extra MI300 partitions beside them."""
    root, cards = f"{sysfs}/class/drm", {}
    for name in filter(re.compile(r"card\d+").fullmatch, list_names(root)):
        event = read_fields(f"{root}/{name}/device/uevent", "=")
        address = event.get("PCI_SLOT_NAME", "")
        if event.get("DRIVER") == "amdgpu" and PCI_ADDRESS.fullmatch(address):
            cards[address] = Path(root, name, "device")
    return cards


class Device:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.uuid: str | None = None
        self.product: str | None = None
        self.pci_id = (read_text(folder / "device") or "").removeprefix("0x")
        self._port = _outer_port(folder)
        self._integrated = self.pci_id == _MI300A
        self._metrics = Metrics({})
        self._health: Fields = {}
        self._health_at = -math.inf
        self._failures: list[OSError] = []
        self._answered = False
        self._identify()

    @property
    def asleep(self) -> bool:
        return read_text(self.folder / "power/runtime_status") in ("suspended", "suspending")

    def read(self) -> Fields:
        self._identify()
        before, self._metrics = self._metrics, Metrics({})
        self._failures, self._answered = [], False
        figures = {} if self.asleep else self._read_sensors(before)
        if not self._answered and (explanation := self._explain_no_sensors()):
            figures, self._health_at = explanation, -math.inf
        return figures | self._read_memory()

    def _identify(self) -> None:
        """Read the name and UUID until they are known. These files fail during a reset."""
        self.product = self.product or read_text(self.folder / "product_name") or None
        if self.uuid is None and re.fullmatch(r"(?!0+$)[0-9a-f]{1,16}", serial := self._text("unique_id")):
            self.uuid = f"GPU-{serial:0>16}"  # as ROCR_VISIBLE_DEVICES spells it

    def _explain_no_sensors(self) -> Fields:
        if self.asleep:
            return {"detail": "It is powered down while idle, and reading its sensors would wake it."}
        if faults := [error for error in self._failures if error.errno not in _NOT_OFFERED]:
            cause = f"Its sensors fail ({faults[0].strerror}), as during a GPU reset."
            return {"state": "lost", "detail": f"{cause} If it lasts, see: dmesg | grep amdgpu"}
        return {}

    def _read_sensors(self, before: Metrics) -> Fields:
        """Return the sensors' values. Up to Linux 6.12, any of these reads wakes a suspended GPU."""
        hwmon = self.folder / "hwmon" / next(iter(list_names(self.folder / "hwmon")), "")
        self._metrics = metrics = gpu_metrics.decode(self._read_sensor(self.folder / "gpu_metrics"))
        self._integrated = self._integrated or metrics.integrated or read_text(hwmon / "in1_label") == "vddnb"
        degrees = self._read_temperatures(hwmon)
        microwatts = self._number(hwmon / "power1_average") or self._number(hwmon / "power1_input")
        figures = {
            "util_pct": self._percent("gpu_busy_percent", metrics.get("busy_pct")),
            "memory_util_pct": self._percent("mem_busy_percent", metrics.get("memory_busy_pct")),
            "decoder_util_pct": gpu_metrics.video_pct(metrics),
            "temperature_c": degrees.get("junction") or _celsius(metrics.get("hotspot_c")) or degrees.get("edge"),
            "memory_temperature_c": degrees.get("mem") or _celsius(metrics.get("memory_c")),
            "fan_pct": _scaled(_at_most(self._number(hwmon / "pwm1"), 255), 100 / 255),
            "power_w": _scaled(microwatts, 1e-6) or _scaled(metrics.get("power_w") or None, 1),
            "power_limit_w": _scaled(self._number(hwmon / "power1_cap") or None, 1e-6),
            "sm_clock_mhz": self._read_clock(hwmon / "freq1_input", "pp_dpm_sclk"),
            "memory_clock_mhz": self._read_clock(hwmon / "freq2_input", "pp_dpm_mclk"),
            "throttle": gpu_metrics.throttle(before, metrics),
            "nvlink_tx_bytes_per_s": gpu_metrics.xgmi_rate("xgmi_write_kib", before, metrics),
            "nvlink_rx_bytes_per_s": gpu_metrics.xgmi_rate("xgmi_read_kib", before, metrics),
            "detail": self._detail(metrics),
        }
        if time.monotonic() - self._health_at > HEALTH_INTERVAL_S:
            self._health, self._health_at = self._read_health(), time.monotonic()
        figures |= self._health | self._read_link(metrics)
        if (replays := metrics.get("pcie_replays")) is not None:
            figures["pcie_replays"] = replays
        return figures

    def _detail(self, metrics: Metrics) -> str | None:
        if not self._answered:
            return "Its driver offers no sensors here, as in many virtual machines."
        if metrics.unknown_revision:
            return (
                f"Its gpu_metrics table has an unknown layout ({metrics.unknown_revision}), "
                "so throttling, video and XGMI figures are missing."
            )
        return None

    def _read_temperatures(self, hwmon: Path) -> dict[str, float | None]:
        """Return the temperatures by label, since MI300 has no `temp1`. Old kernels have one sensor and no label."""
        labels = {number: read_text(hwmon / f"temp{number}_label") for number in (1, 2, 3)}
        labels[1] = labels[1] or "edge"
        return {
            label: _celsius(_scaled(self._number(hwmon / f"temp{number}_input"), 1e-3))
            for number, label in labels.items()
            if label
        }

    def _read_clock(self, sensor: Path, levels: str) -> int | None:
        if (hertz := self._number(sensor)) is not None:
            return round(hertz / 1e6)
        current = re.search(r"(?i)\b(\d{1,6})Mhz *\*", self._text(levels))
        return int(current[1]) if current else None

    def _read_memory(self) -> Fields:
        """Return the driver's own memory counts, which stay readable while the GPU sleeps or resets."""
        # An APU's VRAM is a small part of RAM that is set aside. The rest of what it uses is GTT.
        pools = ("vram", "gtt") if self._integrated else ("vram",)
        used, total = (
            [size for pool in pools if (size := read_int(self.folder / f"mem_info_{pool}_{figure}")) is not None]
            for figure in ("used", "total")
        )
        return {
            "memory_used_bytes": sum(used) if used else None,
            "memory_total_bytes": sum(total) or None,
            "memory_unified": self._integrated,
        }

    def _read_link(self, metrics: Metrics) -> Fields:
        if self._integrated:
            return {}
        generation = _PCIE_GENERATIONS.get(metrics.get("pcie_speed") or 0)
        return {
            "pcie_generation": generation or _generation(self._port, "current"),
            "pcie_width": _at_most(metrics.get("pcie_width"), 32) or read_lanes(self._port / "current_link_width"),
        }

    def _read_health(self) -> Fields:
        ras = self.folder / "ras"
        counts = "\n".join(read_text(ras / name) or "" for name in list_names(ras) if name.endswith("_err_count"))
        ends = () if self._integrated else (self._port, self._port.parent)
        return {
            "ecc_corrected_errors": _sum_matches(r"(?m)^ce: (\d{1,20})$", counts),
            # `de` counts uncorrectable errors whose handling was deferred.
            "ecc_uncorrected_errors": _sum_matches(r"(?m)^[ud]e: (\d{1,20})$", counts),
            "pcie_replays": read_int(self.folder / "pcie_replay_count"),
            "pcie_generation_max": min(filter(None, (_generation(end, "max") for end in ends)), default=None),
            "pcie_width_max": min(filter(None, (read_lanes(end / "max_link_width") for end in ends)), default=None),
            "sm_clock_max_mhz": _max_clock_mhz(self._text("pp_dpm_sclk")),
            "memory_clock_max_mhz": _max_clock_mhz(self._text("pp_dpm_mclk")),
        }

    def _read_sensor(self, sensor: Path) -> bytes:
        """Return a sensor's bytes, and record any error: that tells a reset from a sensor that is not there."""
        try:
            with open(sensor, "rb", buffering=0) as file:
                data: bytes = file.read(65536)
        except (FileNotFoundError, NotADirectoryError):
            return b""
        except OSError as error:
            self._failures.append(error)
            return b""
        self._answered = True
        return data

    def _number(self, sensor: Path) -> int | None:
        return parse_int(self._read_sensor(sensor).decode(errors="replace").strip())

    def _percent(self, name: str, from_table: int | None) -> float | None:
        candidates = (self._number(self.folder / name), from_table)
        return next((float(pct) for pct in candidates if pct is not None and pct <= 100), None)

    def _text(self, name: str) -> str:
        return read_text(self.folder / name) or ""


def _outer_port(folder: Path) -> Path:
    """Return the card's outermost PCIe port. Behind a card's own switch, the GPU's link always looks perfect."""
    port = folder.resolve()
    while read_text(port.parent / "vendor") == "0x1002":
        port = port.parent
    return port


def _generation(port: Path, which: str) -> int | None:
    speed = re.match(r"(\d{1,3}(?:\.\d)?) GT/s", read_text(port / f"{which}_link_speed") or "")
    return _PCIE_GENERATIONS.get(round(float(speed[1]) * 10)) if speed else None


def _max_clock_mhz(levels: str) -> int | None:
    return max(map(int, re.findall(r"(?i)\b(\d{1,6})Mhz", levels)), default=0) or None


def _sum_matches(pattern: str, text: str) -> int | None:
    counts = re.findall(pattern, text)
    return sum(map(int, counts)) if counts else None


def _celsius(degrees: float | None) -> float | None:
    """Return a plausible temperature or None. A sensor that is not fitted reads 0, and one on a dead bus 511."""
    return float(degrees) if degrees and degrees < 200 else None


def _at_most(value: int | None, limit: int) -> int | None:
    return value if value is not None and value <= limit else None


def _scaled(value: int | None, factor: float) -> float | None:
    return None if value is None else round(float(value * factor), 1)
