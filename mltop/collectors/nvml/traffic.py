"""PCIe and NVLink rates, for GPUs where GPM does not give them."""

import time

from mltop.collectors.nvml.calls import CallError, Code, Handle, call, field_values, first_supported
from mltop.collectors.nvml.figures import available
from mltop.collectors.nvml.probe import Fields
from mltop.model.arithmetic import rounded
from mltop.model.rates import Rates

_PCIE_COUNTERS = {"pcie_tx_bytes_per_s": 0, "pcie_rx_bytes_per_s": 1}

_NVLINK_RATES = ("nvlink_tx_bytes_per_s", "nvlink_rx_bytes_per_s")
_KIB_FIELDS = (138, 139)
_NVLINK5_BYTE_FIELDS = (202, 204)
_LINK_COUNT_FIELD = 91
_ALL_LINKS = 2**32 - 1


def pcie(handle: Handle) -> Fields:
    """Return the PCIe rates. The driver measures each direction for 20 ms, and blocks meanwhile."""
    rates = {field: available(call("nvmlDeviceGetPcieThroughput", handle, id)) for field, id in _PCIE_COUNTERS.items()}
    return {field: None if kib is None else kib * 1024.0 for field, kib in rates.items()}


class Nvlink:
    """Computes NVLink rates. NVML's fields are running totals, although it calls them throughput."""

    def __init__(self) -> None:
        self._rates: Rates[str] = Rates()

    def read(self, handle: Handle) -> Fields:
        totals = first_supported(lambda: _summed_by_driver(handle), lambda: _summed_by_link(handle))
        self._rates.begin_tick()
        fields = {}
        for field, (total, time_us) in zip(_NVLINK_RATES, totals, strict=True):
            (rate,) = self._rates.update(field, time_us / 1e6 or time.time(), (total,))
            fields[field] = rounded(rate)
        return fields


def _summed_by_driver(handle: Handle) -> list[tuple[float, int]]:
    totals = field_values(handle, [(field, _ALL_LINKS) for field in _KIB_FIELDS])
    return [(kib * 1024, time_us) for kib, time_us in totals]


def _summed_by_link(handle: Handle) -> list[tuple[float, int]]:
    links = int(field_values(handle, [(_LINK_COUNT_FIELD, 0)])[0][0])
    if not available(links):
        raise CallError("nvmlDeviceGetFieldValues", Code.NOT_SUPPORTED)
    directions = [field_values(handle, [(field, link) for link in range(links)]) for field in _NVLINK5_BYTE_FIELDS]
    return [(sum(total for total, _ in values), values[0][1]) for values in directions]
