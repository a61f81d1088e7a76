from datetime import datetime
from typing import Annotated

from mltop.model.record import Record, doc

# A GPU counts as idle below the first utilization, and as busy from the second.
IDLE_PCT, BUSY_PCT = 5, 80


class Activity(Record, frozen=True, kw_only=True):
    """How much of a GPU, or of a MIG instance, is at work."""

    sm_active_pct: Annotated[float | None, doc("Share of the SMs with work, averaged over time.")] = None
    sm_occupancy_pct: Annotated[float | None, doc("Resident warps against the most that fit.")] = None
    tensor_active_pct: Annotated[float | None, doc("Share of cycles with a tensor pipe at work.")] = None
    dram_active_pct: Annotated[float | None, doc("Memory bandwidth in use against the peak.")] = None


class MigInstance(Activity, frozen=True, kw_only=True):
    """A GPU instance under MIG. Its compute instances share its memory and activity."""

    id: Annotated[int, doc("GPU instance id, as in a process's `gpus[].instance`.")]
    uuid: Annotated[str | None, doc("UUID of its first MIG device.")] = None
    name: Annotated[str | None, doc("Profile, such as `1g.10gb`.")] = None
    memory_used_bytes: Annotated[int | None, doc("Memory in use.")] = None
    memory_total_bytes: Annotated[int | None, doc("Memory of the instance.")] = None


class Xid(Record, frozen=True, kw_only=True):
    """An error event that NVIDIA's driver reported."""

    code: Annotated[int, doc("The Xid number.")]
    time: Annotated[datetime, doc("When mltop last received it.")]
    count: Annotated[int, doc("How often it came.")] = 1
    severity: Annotated[str, doc("`info`, `warning` (mostly the application's fault) or `critical`.")]
    meaning: Annotated[str, doc("What it means, and what to do.")]


class Gpu(Activity, frozen=True, kw_only=True):
    """One physical GPU."""

    index: Annotated[int, doc("NVML's index. AMD GPUs follow NVIDIA's, in PCI order.")]
    uuid: Annotated[str | None, doc("Lasting identity.")] = None
    name: Annotated[str | None, doc("Product name.")] = None
    vendor: Annotated[str, doc("`nvidia` or `amd`.")]
    state: Annotated[
        str, doc("`ok`, `lost`, `denied` (not this user's), or `stalled` (the figures are the last known).")
    ] = "ok"
    detail: Annotated[str | None, doc("Cause and remedy of missing figures.")] = None
    age_s: Annotated[float | None, doc("Age of the figures.")] = None
    pci_bus_id: Annotated[str | None, doc("PCI address, such as `0000:3b:00.0`.")] = None
    driver_version: Annotated[str | None, doc("Version of the kernel driver.")] = None

    util_pct: Annotated[float | None, doc("Time with any kernel running. One busy thread reads 100.")] = None
    memory_util_pct: Annotated[float | None, doc("Time with memory being read or written.")] = None
    encoder_util_pct: Annotated[float | None, doc("Video encoder use.")] = None
    decoder_util_pct: Annotated[float | None, doc("Video decoder use.")] = None
    activity_source: Annotated[
        str | None, doc("Where SM, tensor and DRAM activity come from: `gpm`, `dcgm`, `kfd`.")
    ] = None
    activity_detail: Annotated[str | None, doc("Cause and remedy where they are missing.")] = None
    activity_util_pct: Annotated[
        float | None, doc("Utilization in the earlier interval that DCGM's figures are the mean of.")
    ] = None

    memory_used_bytes: Annotated[int | None, doc("Memory in use, without the driver's reservation.")] = None
    memory_total_bytes: Annotated[int | None, doc("Installed memory.")] = None
    memory_reserved_bytes: Annotated[int | None, doc("Memory that the driver keeps for itself.")] = None
    memory_unattributed_bytes: Annotated[int | None, doc("Memory in use that no visible process accounts for.")] = None
    memory_unified: Annotated[bool, doc("The GPU shares the host's RAM, and its memory figures are the host's.")] = (
        False
    )
    pids: Annotated[tuple[int, ...] | None, doc("The visible processes that use it, in the driver's order.")] = None
    unresolved_pids: Annotated[
        tuple[int, ...] | None, doc("PIDs that the driver lists but that are gone, or belong to another PID namespace.")
    ] = None

    temperature_c: Annotated[float | None, doc("Temperature of the chip.")] = None
    memory_temperature_c: Annotated[float | None, doc("Temperature of the memory.")] = None
    fan_pct: Annotated[float | None, doc("Target fan speed. It can exceed 100.")] = None
    power_w: Annotated[float | None, doc("Power draw.")] = None
    power_limit_w: Annotated[float | None, doc("The limit in force.")] = None
    sm_clock_mhz: Annotated[int | None, doc("SM clock.")] = None
    sm_clock_max_mhz: Annotated[int | None, doc("Highest SM clock.")] = None
    memory_clock_mhz: Annotated[int | None, doc("Memory clock.")] = None
    memory_clock_max_mhz: Annotated[int | None, doc("Highest memory clock.")] = None
    performance_state: Annotated[int | None, doc("P-state, from 0 (fastest) to 15.")] = None
    throttle: Annotated[
        tuple[str, ...] | None,
        doc(
            "Why clocks are held down: `idle`, `application_clocks`, `sw_power_cap`, `hw_slowdown`, `sync_boost`, "
            "`sw_thermal`, `hw_thermal`, `hw_power_brake`, `display_clock`, `board_limit`, `reliability`, "
            "or an unknown bit in hexadecimal."
        ),
    ] = None

    pcie_tx_bytes_per_s: Annotated[float | None, doc("Sent over PCIe.")] = None
    pcie_rx_bytes_per_s: Annotated[float | None, doc("Received over PCIe.")] = None
    pcie_generation: Annotated[int | None, doc("PCIe generation now. It can drop at idle.")] = None
    pcie_generation_max: Annotated[int | None, doc("Highest PCIe generation.")] = None
    pcie_width: Annotated[int | None, doc("PCIe lanes now.")] = None
    pcie_width_max: Annotated[int | None, doc("Most PCIe lanes.")] = None
    pcie_replays: Annotated[int | None, doc("PCIe packets sent again.")] = None
    nvlink_tx_bytes_per_s: Annotated[float | None, doc("Sent over all NVLinks, or XGMI links on AMD.")] = None
    nvlink_rx_bytes_per_s: Annotated[float | None, doc("Received over all NVLinks, or XGMI links on AMD.")] = None

    ecc_corrected_errors: Annotated[int | None, doc("Corrected ECC errors since the driver loaded.")] = None
    ecc_uncorrected_errors: Annotated[int | None, doc("Uncorrected ECC errors since the driver loaded.")] = None
    remapped_rows_corrected: Annotated[int | None, doc("Memory rows replaced after corrected errors.")] = None
    remapped_rows_uncorrected: Annotated[int | None, doc("Memory rows replaced after uncorrected errors.")] = None
    remap_pending: Annotated[bool | None, doc("A row or page waits for a GPU reset to be replaced.")] = None
    remap_failed: Annotated[bool | None, doc("A row could not be replaced.")] = None
    xids: Annotated[
        tuple[Xid, ...] | None, doc("Xid events since mltop started. Earlier ones are only in the kernel log.")
    ] = None

    mig_enabled: Annotated[bool | None, doc("Whether the GPU is divided by MIG.")] = None
    instances: Annotated[tuple[MigInstance, ...], doc("Its MIG instances.")] = ()

    @property
    def key(self) -> str:
        """Identity across snapshots. A GPU that was lost before mltop started has no UUID."""
        return self.uuid or f"{self.vendor}:{self.pci_bus_id or self.index}"

    @property
    def activity_covers_pause(self) -> bool:
        """True if DCGM's means are of an earlier time with pauses, and so say little of the kernels that run now."""
        return self.activity_util_pct is not None and self.activity_util_pct < BUSY_PCT
