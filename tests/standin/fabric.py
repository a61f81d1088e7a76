"""Synthetic sysfs trees for RDMA ports and network interfaces."""


def write(folder, files):
    """Each file is replaced whole, as a read of sysfs never sees half a value."""
    for name, value in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(".draft")
        draft.write_text(f"{value}\n")
        draft.replace(path)
    return folder


def add_port(sysfs, device="mlx5_0", number=1, files=None):
    defaults = {
        "state": "4: ACTIVE",
        "rate": "400 Gb/sec (4X NDR)",
        "link_layer": "InfiniBand",
        "counters/port_xmit_data": 0,
        "counters/port_rcv_data": 0,
        "counters/link_downed": 0,
    }
    files = {name: value for name, value in (defaults | (files or {})).items() if value is not None}
    return write(sysfs / "class/infiniband" / device / "ports" / str(number), files)


def add_interface(sysfs, name, files=None, *, physical=True):
    defaults = {"type": 1, "operstate": "up", "speed": 25000, "statistics/tx_bytes": 0, "statistics/rx_bytes": 0}
    return write(
        sysfs / "class/net" / name, defaults | ({"device/vendor": "0x15b3"} if physical else {}) | (files or {})
    )
