"""Synthetic sysfs trees for RDMA ports and network interfaces."""


def write(folder, files):
    """Each file is replaced whole, as a read of sysfs never sees half a value."""
    for name, value in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.draft")
        draft.write_text(f"{value}\n")
        draft.replace(path)
    return folder


def add_function(sysfs, path, driver="mlx5_core", files=None, *, physical=None):
    """A PCI function at `path` below `devices/`, such as `pci0000:00/0000:00:01.0/0000:01:00.0`."""
    folder = write(sysfs / "devices" / path, {"class": "0x020700", "numa_node": 0} | (files or {}))
    (folder / "driver").symlink_to(sysfs / "bus/pci/drivers" / driver)
    (sysfs / "bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (sysfs / "bus/pci/devices" / folder.name).symlink_to(folder)
    if physical:
        (folder / "physfn").symlink_to(physical)
    return folder


def add_port(sysfs, device="mlx5_0", number=1, files=None, *, function=None, counters=True):
    defaults = {"state": "4: ACTIVE", "rate": "400 Gb/sec (4X NDR)", "link_layer": "InfiniBand"}
    if counters:
        defaults |= {"counters/port_xmit_data": 0, "counters/port_rcv_data": 0, "counters/link_downed": 0}
    files = {name: value for name, value in (defaults | (files or {})).items() if value is not None}
    adapter = _place(sysfs, "infiniband", device, function)
    return write(adapter / "ports" / str(number), files)


def add_interface(sysfs, name, files=None, *, physical=True, function=None):
    defaults = {"type": 1, "operstate": "up", "speed": 25000, "statistics/tx_bytes": 0, "statistics/rx_bytes": 0}
    hardware = {"device/vendor": "0x15b3"} if physical and not function else {}
    return write(_place(sysfs, "net", name, function), defaults | hardware | (files or {}))


def add_stacked(sysfs, name, kind, *lowers):
    return add_interface(
        sysfs, name, {"uevent": f"DEVTYPE={kind}"} | {f"lower_{each}": "" for each in lowers}, physical=False
    )


def add_veth(sysfs, name):
    return add_interface(sysfs, name, {"ifindex": 20, "iflink": 2, "speed": 10000}, physical=False)


def _place(sysfs, group, name, function):
    """As in the kernel, a class lists links to folders that lie under their device."""
    entry = sysfs / "class" / group / name
    if function and not entry.exists():
        (function / group / name).mkdir(parents=True)
        (function / group / name / "device").symlink_to(function)
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.symlink_to(function / group / name)
    return entry
