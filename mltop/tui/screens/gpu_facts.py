"""Everything known about one GPU, as labelled lines."""

from mltop.model.gpu import Gpu
from mltop.model.units import byte_rate, percent, size
from mltop.views.figures import DASH, named, pair, show
from mltop.views.gpu_health import find_troubles
from mltop.views.lines import Line, dim, fit, hanging, join, plain

_LABEL_WIDTH = 12


def _labelled(label: str, *parts: Line) -> Line:
    return fit(dim(label), _LABEL_WIDTH) + join(parts)


def _traffic(received: float | None, sent: float | None) -> Line:
    return join([named("rx", show(received, byte_rate)), named("tx", show(sent, byte_rate))])


def device_lines(gpu: Gpu) -> list[Line]:
    throttle = DASH if gpu.throttle is None else plain(", ".join(gpu.throttle).replace("_", " ") or "no")
    return [
        _labelled(
            "Busy", named("UTIL", show(gpu.util_pct, percent)), named("memory", show(gpu.memory_util_pct, percent))
        ),
        _labelled(
            "Activity",
            named("SM", show(gpu.sm_active_pct, percent)),
            named("tensor", show(gpu.tensor_active_pct, percent)),
            named("DRAM", show(gpu.dram_active_pct, percent)),
        ),
        _labelled("Occupancy", show(gpu.sm_occupancy_pct, percent)),
        _labelled(
            "Memory",
            pair(gpu.memory_used_bytes, gpu.memory_total_bytes, size),
            dim("shared with the host")
            if gpu.memory_unified
            else named("no owner", show(gpu.memory_unattributed_bytes, size)),
        ),
        _labelled(
            "Power",
            pair(gpu.power_w, gpu.power_limit_w, "{:.0f} W"),
            named("state", show(gpu.performance_state, "P{}")),
        ),
        _labelled(
            "Cooling",
            show(gpu.temperature_c, "{:.0f}°C"),
            named("memory", show(gpu.memory_temperature_c, "{:.0f}°C")),
            named("fan", show(gpu.fan_pct, percent)),
        ),
        _labelled(
            "Clocks MHz",
            named("SM", pair(gpu.sm_clock_mhz, gpu.sm_clock_max_mhz, "{}")),
            named("memory", pair(gpu.memory_clock_mhz, gpu.memory_clock_max_mhz, "{}")),
        ),
        _labelled("Throttled", throttle),
        _labelled("PCIe", _traffic(gpu.pcie_rx_bytes_per_s, gpu.pcie_tx_bytes_per_s)),
        _labelled(
            "PCIe link",
            named("gen", pair(gpu.pcie_generation, gpu.pcie_generation_max, "{}")),
            named("lanes", pair(gpu.pcie_width, gpu.pcie_width_max, "{}")),
            named("replays", show(gpu.pcie_replays, "{:,}")),
        ),
        _labelled(
            "XGMI" if gpu.vendor == "amd" else "NVLink", _traffic(gpu.nvlink_rx_bytes_per_s, gpu.nvlink_tx_bytes_per_s)
        ),
        _labelled(
            "Video",
            named("encoder", show(gpu.encoder_util_pct, percent)),
            named("decoder", show(gpu.decoder_util_pct, percent)),
        ),
        _labelled("PCI", plain(gpu.pci_bus_id or "-"), named("driver", plain(gpu.driver_version or "-"))),
        _labelled("UUID", plain(gpu.uuid or "-")),
    ]


def health_lines(gpu: Gpu, width: int) -> list[Line]:
    def errors(label: str, corrected: int | None, uncorrected: int | None) -> Line:
        return _labelled(
            label, named("corrected", show(corrected, "{:,}")), named("uncorrected", show(uncorrected, "{:,}"))
        )

    xids = DASH if gpu.xids is None else plain(f"{sum(xid.count for xid in gpu.xids)} since mltop started")
    return [
        *(line for trouble in find_troubles(gpu) for line in hanging(trouble.text, width, trouble.role)),
        errors("ECC errors", gpu.ecc_corrected_errors, gpu.ecc_uncorrected_errors),
        errors("Bad rows", gpu.remapped_rows_corrected, gpu.remapped_rows_uncorrected),
        _labelled("Xid events", xids),
    ]
