"""/proc and sysfs text, netlink, and amdgpu's table."""

import contextlib
import os
import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mltop.collectors import netlink
from mltop.collectors.amdgpu import gpu_metrics
from mltop.collectors.amdgpu.fdinfo import DrmClients
from mltop.collectors.cgroup_limits import CgroupLimits
from mltop.collectors.netdev import NetdevCollector
from mltop.collectors.processes.cgroups import parse_owner
from mltop.collectors.rdma.identity import identify
from mltop.collectors.sysfs import list_names, read_int, read_text
from mltop.model.codec import encode
from tests.properties.generators import costly, damaged

counts = st.integers(0, 2**64 - 1)
no_numbers = st.sampled_from(
    [b"", b"N/A (no PMA)", b"-1", b"max", b"0x1f", b"1 2", b"1_0", b"\xff", b"9" * 5000, "²".encode()]
)
DONE = struct.pack("=IHHIIi", 20, 3, 0, 1, 0, 0)
TABLES = [(1, 3, 120), (1, 5, 360), (1, 6, 1664), (1, 8, 3872), (2, 4, 168), (3, 0, 264)]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())


def padded(data):
    return data + bytes(-len(data) % 4)


def message(body):
    return padded(struct.pack("=IHHII", 16 + len(body), 20, 0, 1, 0) + body)


def ask(*datagrams):
    ours, kernel = socket.socketpair(type=socket.SOCK_DGRAM)
    with ours, kernel:
        ours.setblocking(False)
        for each in datagrams:
            kernel.send(each)
        return list(netlink.ask(ours, 20, b""))


@given(counts | no_numbers)
def test_a_file_holds_its_number_or_an_unknown_and_never_a_false_zero(folder, content):
    write(folder, {"count": content})
    assert read_int(folder / "count") == (content if isinstance(content, int) else None)


def test_only_the_start_of_an_endless_file_is_read():
    assert len(read_text("/dev/zero")) == 65536


@costly
@given(st.sets(st.integers(0, 200), max_size=6))
def test_devices_are_listed_by_number(tmp_path_factory, numbers):
    write(folder := tmp_path_factory.mktemp("devices"), {f"mlx5_{each}": "" for each in numbers})
    assert list_names(folder) == [f"mlx5_{each}" for each in sorted(numbers)]


@costly
@given(counts | no_numbers, st.integers(1, 800_000) | no_numbers)
def test_an_interface_has_its_figures_or_unknowns(folder, sent, speed):
    files = {"statistics/tx_bytes": sent, "speed": speed, "type": 1, "operstate": "up", "device/vendor": "0x15b3"}
    write(folder / "class/net/eth0", files)
    (reading,) = NetdevCollector(folder).read()
    assert reading.link.tx_bytes == (sent if isinstance(sent, int) else None)
    assert reading.link.speed_bits_per_s == (speed * 10**6 if isinstance(speed, int) else None)


@costly
@given(st.sampled_from([2.5, 25, 400]) | no_numbers, st.binary(max_size=4))
def test_a_port_has_its_rate_or_an_unknown(folder, rate, board):
    known = not isinstance(rate, bytes)
    write(folder / "mlx5_0", {"ports/1/rate": f"{rate} Gb/sec (4X NDR)" if known else rate, "board_id": board})
    link = identify(folder / "mlx5_0/ports/1")
    assert link.speed_bits_per_s == (rate * 1e9 if known else None)
    encode(link)  # raises on text that is not valid Unicode


@costly
@given(st.lists(st.tuples(st.none() | st.integers(1, 64), st.none() | st.integers(1, 2**40)), min_size=3, max_size=3))
def test_the_tightest_limit_of_a_cgroup_and_its_ancestors_holds(folder, levels):
    for path, (cores, memory) in zip(("a", "a/b", "a/b/c"), levels, strict=True):
        files = {"cpu.max": f"{cores * 100000 if cores else 'max'} 100000", "memory.max": memory or "max"}
        write(folder / "fs/cgroup" / path, files)
    limits = CgroupLimits(folder).read(7, "0::/a/b/c")
    assert [limits.cpu_cores, limits.memory_bytes] == [
        min(filter(None, each), default=None) for each in zip(*levels, strict=True)
    ]
    assert limits.memory_left_bytes is None


@given(st.binary(min_size=32, max_size=32).map(bytes.hex), st.uuids().map(str), st.integers(1, 10**9), st.booleans())
def test_a_cgroup_names_its_container_pod_and_job_with_either_driver(container, pod, job, systemd):
    path = f"/kubepods/burstable/pod{pod}/{container}"
    if systemd:
        path = f"/kubepods.slice/kubepods-pod{pod.replace('-', '_')}.slice/cri-containerd-{container}.scope"
    owner = parse_owner(f"4:memory:/slurm/uid_1/job_{job}/step_0\n0::{path}")
    assert (owner.container, owner.pod, owner.slurm_job) == (container, pod, str(job))


@costly
@given(st.integers(0, 2**40) | no_numbers, st.sampled_from([("", 1), (" KiB", 2**10), (" MiB", 2**20)]))
def test_a_drm_clients_memory_is_in_bytes_or_unknown(folder, count, unit):
    size = f"{count}{unit[0]}".encode() if isinstance(count, int) else count
    fields = b"drm-driver:\tamdgpu\ndrm-pdev:\t0000:03:00.0\ndrm-client-id:\t4\ndrm-memory-vram:\t%b\n" % size
    write(folder / "proc/7", {"fdinfo/3": fields, "fd/0": ""})
    with contextlib.suppress(FileExistsError):
        os.symlink("/dev/dri/renderD128", folder / "proc/7/fd/3")
    use = DrmClients(folder / "proc").read()["0000:03:00.0"][7]
    assert (use.vram_bytes, use.gtt_bytes) == (count * unit[1] if isinstance(count, int) else None, None)


@given(st.lists(st.tuples(st.integers(0, 0x3FFF), st.binary(max_size=9)), max_size=5), st.sampled_from([0, 0x8000]))
def test_netlink_attributes_survive_padding_and_flags(found, nested):
    body = b"".join(padded(struct.pack("=HH", 4 + len(value), kind | nested) + value) for kind, value in found)
    assert list(netlink.attributes(body)) == found


@given(st.lists(st.lists(st.binary(max_size=9), min_size=1, max_size=3), max_size=3))
def test_netlink_replies_are_the_same_however_they_are_batched(batches):
    assert ask(*(b"".join(map(message, each)) for each in batches), DONE) == [b for each in batches for b in each]


@given(damaged(message(b"abcde") + message(netlink.number_attribute(1, 2)) + DONE))
def test_a_damaged_netlink_reply_ends_and_raises_only_oserror(datagram):
    with contextlib.suppress(OSError):
        assert all(len(list(netlink.attributes(body))) <= len(body) / 4 for body in ask(datagram, DONE))


@pytest.mark.parametrize("datagram", [b"", bytes(16), message(bytes(70_000))], ids=len)
def test_a_netlink_reply_without_a_length_or_past_the_limit_is_an_error(datagram):
    with pytest.raises(OSError, match="cut off"):
        ask(datagram, DONE)


@given(st.sampled_from(TABLES), st.binary(min_size=1, max_size=13), st.binary(min_size=1, max_size=13))
def test_no_two_gpu_tables_give_an_impossible_figure_and_a_blank_one_gives_none(table, one, other):
    form, content, size = table
    before, now, blank = (
        gpu_metrics.decode((struct.pack("<HBB", size, form, content) + fill * size)[:size])
        for fill in (one, other, b"\xff")
    )
    assert now.table and {value for values in blank.table.values() for value in values} == {None}
    assert 0 <= (gpu_metrics.video_pct(now) or 0) <= 100
    assert (gpu_metrics.xgmi_rate("xgmi_read_kib", before, now) or 0) >= 0
    assert gpu_metrics.throttle(before, blank) is None


@given(damaged(struct.pack("<HBBIQHQ2Q", 42, 1, 9, 2, 2 << 20 | 1, 55, 6 << 20 | 29 << 10 | 2, 1, 2)))
def test_a_damaged_list_of_gpu_attributes_is_read_or_of_an_unknown_revision(data):
    metrics = gpu_metrics.decode(data)
    assert not (metrics.table and metrics.unknown_revision)
