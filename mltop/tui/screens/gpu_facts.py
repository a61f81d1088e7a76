"""Everything known about one GPU, as labelled lines."""

from mltop.model.gpu import Gpu
from mltop.model.units import byte_rate, percent, size
from mltop.views.figures import DASH, Form, named, pair, show
from mltop.views.gpu_health import find_troubles
from mltop.views.lines import Line, dim, fit, hanging, join, plain

_LABEL_WIDTH = 12


def device_lines(gpu: Gpu) -> list[Line]:
    throttle = DASH if gpu.throttle is None else plain(", ".join(gpu.throttle).replace("_", " ") or "no")
    no_owner = _figure("no owner", gpu.memory_unattributed_bytes, size)
    facts = {
        "Busy": [_figure("UTIL", gpu.util_pct), _figure("memory", gpu.memory_util_pct)],
        "Activity": [
            _figure("SM", gpu.sm_active_pct),
            _figure("tensor", gpu.tensor_active_pct),
            _figure("DRAM", gpu.dram_active_pct),
        ],
        "Occupancy": [show(gpu.sm_occupancy_pct, percent)],
        "Memory": [
            pair(gpu.memory_used_bytes, gpu.memory_total_bytes, size),
            dim("shared with the host") if gpu.memory_unified else no_owner,
        ],
        "Power": [pair(gpu.power_w, gpu.power_limit_w, "{:.0f} W"), _figure("state", gpu.performance_state, "P{}")],
        "Cooling": [
            show(gpu.temperature_c, "{:.0f}°C"),
            _figure("memory", gpu.memory_temperature_c, "{:.0f}°C"),
            _figure("fan", gpu.fan_pct),
        ],
        "Clocks MHz": [
            named("SM", pair(gpu.sm_clock_mhz, gpu.sm_clock_max_mhz, "{}")),
            named("memory", pair(gpu.memory_clock_mhz, gpu.memory_clock_max_mhz, "{}")),
        ],
        "Throttled": [throttle],
        "PCIe": _traffic(gpu.pcie_rx_bytes_per_s, gpu.pcie_tx_bytes_per_s),
        "PCIe link": [
            named("gen", pair(gpu.pcie_generation, gpu.pcie_generation_max, "{}")),
            named("lanes", pair(gpu.pcie_width, gpu.pcie_width_max, "{}")),
            _figure("replays", gpu.pcie_replays, "{:,}"),
        ],
        "XGMI" if gpu.vendor == "amd" else "NVLink": _traffic(gpu.nvlink_rx_bytes_per_s, gpu.nvlink_tx_bytes_per_s),
        "Video": [_figure("encoder", gpu.encoder_util_pct), _figure("decoder", gpu.decoder_util_pct)],
        "PCI": [plain(gpu.pci_bus_id or "-"), named("driver", plain(gpu.driver_version or "-"))],
        "UUID": [plain(gpu.uuid or "-")],
    }
    return _labelled(facts)


def health_lines(gpu: Gpu, width: int) -> list[Line]:
    troubles = [line for trouble in find_troubles(gpu) for line in hanging(trouble.text, width, trouble.role)]
    xids = DASH if gpu.xids is None else plain(f"{sum(xid.count for xid in gpu.xids)} since mltop started")
    facts = {
        "ECC errors": _errors(gpu.ecc_corrected_errors, gpu.ecc_uncorrected_errors),
        "Bad rows": _errors(gpu.remapped_rows_corrected, gpu.remapped_rows_uncorrected),
        "Xid events": [xids],
    }
    return troubles + _labelled(facts)


def _labelled(facts: dict[str, list[Line]]) -> list[Line]:
    return [fit(dim(label), _LABEL_WIDTH) + join(parts) for label, parts in facts.items()]


def _figure(name: str, value: float | None, form: Form = percent) -> Line:
    return named(name, show(value, form))


def _traffic(received: float | None, sent: float | None) -> list[Line]:
    return [_figure("rx", received, byte_rate), _figure("tx", sent, byte_rate)]


def _errors(corrected: int | None, uncorrected: int | None) -> list[Line]:
    return [_figure("corrected", corrected, "{:,}"), _figure("uncorrected", uncorrected, "{:,}")]
