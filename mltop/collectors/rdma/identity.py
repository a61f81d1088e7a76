"""Identifies an RDMA port: its kind, its speed, and the interface or port that it runs on."""

import re
from pathlib import Path

from msgspec.structs import replace

from mltop.collectors.pci import with_hardware
from mltop.collectors.sysfs import list_names, parse_int, read_int, read_text
from mltop.model.link import Link
from mltop.model.text import valid

# These two call their link layer InfiniBand.
_KINDS_BY_DRIVER = {"efa": "efa", "hfi1": "omnipath", "i40iw": "iwarp"}


def identify(port: Path) -> Link:
    adapter = port.parents[1]
    soft_parent = read_text(adapter / "parent")
    rate = re.match(r"(\d{1,6}(?:\.\d+)?) Gb/sec", read_text(port / "rate") or "")
    link = Link(
        name=valid(f"{adapter.name}:{port.name}"),
        kind="other",
        rdma=True,
        virtual="software" if soft_parent else "bond" if "_bond_" in adapter.name else None,
        within_parents=bool(soft_parent),
        model=read_text(adapter / "board_id") or None,
        speed_bits_per_s=(round(float(rate[1]) * 1e9) or None) if rate else None,
    )
    link = with_hardware(link, adapter / "device")
    kind = _kind(port, link.driver)
    parent = soft_parent or (_interface(port) if kind in ("roce", "iwarp") else None)
    parent = parent or next((f"{name}:{port.name}" for name in list_names(adapter / "device/physfn/infiniband")), None)
    return replace(link, kind=kind, parents=(valid(parent),) if parent else ())


def _kind(port: Path, driver: str | None) -> str:
    adapter = port.parents[1]
    # udev renames devices, so the name tells the driver only where the link to it is missing.
    for name, kind in _KINDS_BY_DRIVER.items():
        if (driver or adapter.name).startswith(name):
            return kind
    if "RNIC" in (read_text(adapter / "node_type") or ""):
        return "iwarp"
    layer = read_text(port / "link_layer") or "InfiniBand"
    if layer == "Unknown" and (port / "hw_counters/rdma_read_resp_bytes").exists():
        return "efa"
    return {"InfiniBand": "infiniband", "Ethernet": "roce"}.get(layer, "other")


def _interface(port: Path) -> str | None:
    if named := read_text(port / "gid_attrs/ndevs/0"):
        return named
    interfaces, index = port.parents[1] / "device/net", (parse_int(port.name) or 1) - 1
    return next(
        (name for name in list_names(interfaces) if (read_int(interfaces / name / "dev_port") or 0) == index), None
    )
