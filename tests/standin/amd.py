"""Synthetic sysfs and /proc trees of AMD GPUs. Their layout follows the kernel's source; every figure is invented.

machine = AmdMachine(tmp_path)
card = machine.add_mi300()
card.add_compute(pid, vram_bytes=2**30, compute_units=152)
AmdgpuCollector(machine.sysfs, machine.proc).read()
"""

import ctypes
import shutil
import struct

GIB = 2**30
_TYPES = {"H": ctypes.c_uint16, "I": ctypes.c_uint32, "Q": ctypes.c_uint64}


def _fields(text):
    """`H:name*4` is `uint16_t name[4]`. ctypes works out the offsets, apart from the ones that the product lists."""
    for word in text.split():
        kind, _, rest = word.partition(":")
        name, _, count = rest.partition("*")
        yield name, _TYPES[kind] * int(count or 1)


def _struct(*fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields)})


def _partitions(jpeg, counters):
    one = _struct(*_fields(f"I:busy*8 H:jpeg*{jpeg} H:video*4 Q:counters*{8 * counters}"))
    return [*_fields("H:clocks*21 H:partition_count"), ("partitions", one * 8), *_fields("I:recoveries")]


_V1_1 = (
    "H:edge H:hotspot H:memory H:regulators*3 H:busy H:memory_busy H:video H:power Q:energy Q:clock_ns H:clocks*14 "
    "I:throttle H:fan H:pcie_width H:pcie_speed H:padding I:totals*2 H:hbm*4"
)
_MI300 = "H:hotspot H:memory H:regulator H:power H:busy H:memory_busy"
_LINKS = "I:locks H:pcie_width H:pcie_speed H:xgmi*2 I:totals*2 Q:pcie*3 Q:replays Q:rollovers"
_XGMI = "Q:xgmi_read*8 Q:xgmi_write*8"
_V1_6 = f"Q:energy Q:clock_ns I:cycles I:residencies*5 {_LINKS} I:naks*2 {_XGMI}"
_V1_7 = f"{_MI300} Q:bandwidth {_V1_6} H:xgmi_status*8 H:padding Q:firmware_time"
_V2_1 = "H:heat*12 H:busy H:video Q:clock_ns H:power*12 H:clocks*22 I:throttle H:fan H:padding*3"
_REVISIONS = {
    "1.1": _fields(_V1_1),
    "1.2": _fields(f"{_V1_1} Q:firmware_time"),
    "1.3": _fields(f"{_V1_1} Q:firmware_time H:voltages*4 Q:throttlers"),
    "1.4": _fields(f"{_MI300} H:video*4 Q:energy Q:clock_ns I:throttle {_LINKS} {_XGMI} Q:firmware_time H:clocks*22"),
    "1.5": _fields(
        f"{_MI300} H:video*4 H:jpeg*32 Q:energy Q:clock_ns I:throttle {_LINKS} I:naks*2 {_XGMI} Q:firmware_time "
        "H:clocks*22"
    ),
    "1.6": [*_fields(f"{_MI300} {_V1_6} Q:firmware_time"), *_partitions(32, 1)],
    "1.7": [*_fields(_V1_7), *_partitions(32, 2)],
    "1.8": [*_fields(_V1_7), *_partitions(40, 5)],
    "2.1": _fields(_V2_1),
    "2.2": _fields(f"{_V2_1} Q:throttlers"),
    "2.3": _fields(f"{_V2_1} Q:throttlers H:averages*12"),
    "2.4": _fields(f"{_V2_1} Q:throttlers H:averages*18"),
    "3.0": _fields(
        "H:heat*19 H:busy H:video H:activity*28 Q:clock_ns I:power H:ipu I:powers*4 H:cores*19 H:clocks*26 "
        "I:residencies*7 I:filter"
    ),
}
_STRUCTS = {revision: _struct(*_fields("H:header*2"), *fields) for revision, fields in _REVISIONS.items()}
# Revision 1.9: each field's first id, and its type.
_ATTRIBUTES = {
    "hotspot": (0, "H"),
    "memory": (1, "H"),
    "power": (3, "H"),
    "busy": (4, "H"),
    "memory_busy": (5, "H"),
    "energy": (7, "Q"),
    "clock_ns": (8, "Q"),
    "residencies": (10, "I"),
    "pcie_width": (16, "H"),
    "pcie_speed": (17, "H"),
    "replays": (25, "Q"),
    "xgmi_read": (29, "Q"),
    "xgmi_write": (30, "Q"),
    "video": (42, "H"),
}


def gpu_metrics(revision, **values):
    """A table with every other field blank, as the driver leaves them."""
    values = {name: value if isinstance(value, list) else [value] for name, value in values.items()}
    if revision == "1.9":
        data = _attribute_list(values)
    else:
        table = _STRUCTS[revision].from_buffer_copy(b"\xff" * ctypes.sizeof(_STRUCTS[revision]))
        for name, numbers in values.items():
            if name == "video" and hasattr(table, "partitions"):
                for partition, number in zip(table.partitions[::2], numbers, strict=False):
                    partition.video[0] = number
            else:
                getattr(table, name)[: len(numbers)] = numbers
        data = bytes(table)[4:]
    return struct.pack("<HBB", 4 + len(data), *map(int, revision.split("."))) + data


def _attribute_list(values):
    entries = []
    for name, numbers in values.items():
        first, kind = _ATTRIBUTES[name]
        for number, group in enumerate([[each] for each in numbers] if name == "residencies" else [numbers], first):
            word = {"H": 2, "I": 4, "Q": 6}[kind] << 20 | number << 10 | len(group)
            entries.append(struct.pack(f"<Q{len(group)}{kind}", word, *group))
    return struct.pack("<i", len(entries)) + b"".join(entries)


def write(folder, files):
    """A value of None removes the file."""
    for name, value in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            path.rmdir()
        if value is None:
            path.unlink(missing_ok=True)
        else:
            # Replaced whole, since an mltop that runs beside the test may be reading it.
            draft = path.with_name(".draft")
            draft.write_bytes(value if isinstance(value, bytes) else f"{value}\n".encode())
            draft.replace(path)


def _levels(*megahertz):
    return "\n".join(f"{level}: {each}Mhz {'*' * (level == 1)}" for level, each in enumerate(megahertz))


class AmdMachine:
    def __init__(self, root):
        self.sysfs, self.proc = root / "sys", root / "proc"
        self.kfd = self.sysfs / "class/kfd/kfd"
        self.cards = []
        self._minors = self._nodes = 0
        (self.kfd / "proc").mkdir(parents=True, exist_ok=True)
        write(self.proc, {"sys/kernel/osrelease": "6.12.0-synthetic"})
        write(self.kfd / "topology/nodes/0", {"gpu_id": 0, "properties": "cpu_cores_count 64\nsimd_count 0"})

    def add_radeon(self, address="0000:03:00.0"):
        """An RX 7900 XTX: 24 GiB, 96 compute units, a fan, no name, no ECC and no occupancy."""
        card = self.add_card(address, "744c", vram_gib=24, pcie="16.0")
        card.add_node(96, 110000)
        card.set(pp_dpm_sclk=_levels(500, 2300, 2500), pp_dpm_mclk=_levels(96, 1249), mem_busy_percent=35)
        card.set_sensors(temp1_label="edge", temp1_input=58000, power1_average=287_000_000, power1_cap=327_000_000)
        card.set_sensors(pwm1=102, freq1_input=2_304_000_000, freq2_input=1_249_000_000)
        card.set_metrics("1.3", hotspot=71, video=12, pcie_width=16, pcie_speed=160, throttlers=1 << 36)
        return card

    def add_mi210(self, address="0000:43:00.0"):
        """64 GiB and 104 compute units."""
        card = self.add_card(address, "740f", vram_gib=64, pcie="16.0")
        card.add_node(104, 90010)
        card.set(product_name="AMD Instinct MI210", pcie_replay_count=0, mem_busy_percent=35)
        card.set(pp_dpm_sclk=_levels(500, 1700), pp_dpm_mclk=_levels(400, 1600))
        card.set(**{"ras/umc_err_count": "ue: 0\nce: 0", "ras/gfx_err_count": "ue: 0\nce: 0"})
        card.set_sensors(temp1_label="edge", temp1_input=58000, power1_average=243_000_000, power1_cap=300_000_000)
        card.set_sensors(freq1_input=1_700_000_000, freq2_input=1_600_000_000)
        card.set_metrics("1.3", hotspot=71, pcie_width=16, pcie_speed=160, throttlers=0)
        return card

    def add_mi300(self, address="0000:85:00.0", partitions=1, revision="1.5"):
        """An MI300X: 192 GiB and 304 compute units. Eight partitions make CPX mode."""
        card = self.add_card(address, "74a1", vram_gib=192, pcie="32.0")
        for number in range(partitions):
            card.add_node(304 // partitions, 90402, number)
        for _ in range(7):
            platform = self.sysfs / f"devices/platform/amdgpu_xcp_{self._minors}"
            write(platform, {"uevent": f"MODALIAS=platform:{platform.name}"})
            self.add_drm_device(platform)
        card.set(product_name="AMD Instinct MI300X OAM", **{"ras/umc_err_count": "ue: 0\nce: 0\nde: 0"})
        card.set(pp_dpm_sclk=_levels(500, 2100), pp_dpm_mclk=_levels(900, 1300))
        card.set_sensors(power1_input=612_000_000, power1_cap=750_000_000)
        card.set_sensors(freq1_input=2_100_000_000, freq2_input=1_300_000_000)
        card.set_metrics(revision, memory_busy=35, video=[0] * 4, pcie_width=16, pcie_speed=320, replays=0)
        card.set_metrics(clock_ns=10**9, xgmi_read=[0] * 8, xgmi_write=[0] * 8)
        return card

    def add_card(self, address, pci_id, *, vram_gib, pcie):
        """What all three share: 87% busy, 2 GiB in use, 71 °C at the junction and 64 °C in memory."""
        folder = self.sysfs / "devices/pci0000:00" / f"port-{address}" / address
        card = Card(self, folder, address, self.add_drm_device(folder))
        card.set(uevent=f"DRIVER=amdgpu\nPCI_ID=1002:{pci_id.upper()}\nPCI_SLOT_NAME={address}")
        card.set(vendor="0x1002", device=f"0x{pci_id}", unique_id=f"5e7a11c0de{len(self.cards):06x}")
        card.set(gpu_busy_percent=87, mem_info_vram_total=vram_gib * GIB, mem_info_vram_used=2 * GIB)
        card.set(mem_info_gtt_total=32 * GIB, mem_info_gtt_used=GIB, **{"power/runtime_status": "active"})
        for which in ("current", "max"):
            card.set(**{f"{which}_link_speed": f"{pcie} GT/s PCIe", f"{which}_link_width": 16})
        card.set_sensors(name="amdgpu", temp2_label="junction", temp2_input=71000, temp3_label="mem", temp3_input=64000)
        self.cards.append(card)
        return card

    def add_drm_device(self, folder):
        entry = self.sysfs / f"class/drm/card{self._minors}"
        self._minors += 1
        entry.mkdir(parents=True)
        (entry / "device").symlink_to(folder)
        return entry

    def add_kfd_node(self, properties):
        self._nodes += 1
        gpu_id, text = 40000 + self._nodes, "\n".join(f"{key} {value}" for key, value in properties.items())
        write(self.kfd / f"topology/nodes/{self._nodes}", {"gpu_id": gpu_id, "properties": text})
        return gpu_id

    def open_file(self, pid, fd, target, *, fdinfo="pos:\t0", parent=1):
        write(self.proc / str(pid), {"status": f"Pid:\t{pid}\nPPid:\t{parent}", f"fdinfo/{fd}": fdinfo})
        link = self.proc / f"{pid}/fd/{fd}"
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(target)

    def end_process(self, pid):
        for folder in (self.proc, self.kfd / "proc"):
            shutil.rmtree(folder / str(pid), ignore_errors=True)


class Card:
    def __init__(self, machine, folder, address, drm_entry):
        self.machine, self.folder, self.address, self.drm_entry = machine, folder, address, drm_entry
        self.hwmon = folder / "hwmon/hwmon4"
        self.gpu_ids = []
        self._counts_waves = False
        self._revision, self._metrics = None, {}

    def set(self, **files):
        write(self.folder, files)

    def set_sensors(self, **files):
        write(self.hwmon, files)

    def set_metrics(self, revision=None, **values):
        """Changes some fields of `gpu_metrics`. With a revision, it starts from a blank table."""
        if revision:
            self._revision, self._metrics = revision, {}
        self._metrics |= values
        self.set(gpu_metrics=gpu_metrics(self._revision, **self._metrics))

    def suspend(self):
        self.set(**{"power/runtime_status": "suspended"})

    def fail_sensors(self):
        """As during a reset. A folder in a file's place fails every read, even root's."""
        readings = [path for path in self.hwmon.iterdir() if not path.name.endswith(("label", "name"))]
        for path in [*readings, *self.folder.glob("*_percent"), self.folder / "gpu_metrics", self.folder / "unique_id"]:
            path.unlink()
            path.mkdir()

    def add_node(self, compute_units, gfx_version, partition=0):
        domain, bus, _ = self.address.split(":")
        place = {"domain": int(domain, 16), "location_id": int(bus, 16) << 8 | partition}
        size = {"simd_count": 4 * compute_units, "simd_per_cu": 4, "gfx_target_version": gfx_version}
        self.gpu_ids.append(self.machine.add_kfd_node(place | size))
        self._counts_waves = gfx_version // 10000 == 9

    def add_compute(self, pid, vram_bytes=GIB, compute_units=0, *, partition=0, queue=True):
        """A ROCm process, or new figures for it. Like a real one, it has files for the GPUs that it leaves unused."""
        folder, used = self.machine.kfd / f"proc/{pid}", self.gpu_ids[partition]
        for card in self.machine.cards:
            for gpu_id in card.gpu_ids:
                if gpu_id == used or not (folder / f"vram_{gpu_id}").exists():
                    waves = compute_units * (gpu_id == used) if card._counts_waves else None
                    write(folder, {f"vram_{gpu_id}": vram_bytes * (gpu_id == used)})
                    write(folder, {f"stats_{gpu_id}/cu_occupancy": waves})
        write(folder, {f"queues/{used}/gpuid": used if queue else None})

    def add_graphics(self, pid, vram_bytes=GIB, *, fd=5, client=None, gtt_bytes=0, parent=1, **engines_ns):
        """A descriptor on the card's render node, or new figures for it. Engines are `gfx`, `compute`, `dec`..."""
        lines = [
            "pos:\t0",
            "drm-driver:\tamdgpu",
            f"drm-client-id:\t{client or pid * 100 + fd}",
            f"drm-pdev:\t{self.address}",
            f"drm-memory-vram:\t{vram_bytes // 1024} KiB",
            f"drm-memory-gtt: \t{gtt_bytes // 1024} KiB",
            *(f"drm-engine-{engine}:\t{total} ns" for engine, total in engines_ns.items()),
        ]
        self.machine.open_file(pid, fd, "/dev/dri/renderD128", fdinfo="\n".join(lines), parent=parent)
