"""What the kernel tells of processes: their counters, their ROCm memory, their sockets and their RDMA devices."""

import ipaddress
import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mltop.collectors import netlink
from mltop.collectors.amdgpu.kfd import Kfd
from mltop.collectors.processes.cgroups import parse_owner
from mltop.collectors.processes.stat import TICKS_PER_S, read_stat
from mltop.collectors.rdma import nldev
from mltop.collectors.tcp.diag import read_sockets
from tests.properties.generators import costly, pieces
from tests.properties.test_kernel import DONE, counts, message, no_numbers, padded, write

ids = st.integers(1, 2**32 - 1)
names = st.text("abm_05", min_size=1, max_size=9)


def attribute(kind, value):
    return padded(struct.pack("=HH", 4 + len(value), kind) + value)


def table(kind, entries):
    return attribute(kind | 0x8000, b"".join(attribute(1, each) for each in entries))


def answered(read, *datagrams):
    """What it reads from a kernel that answers with those."""
    ours, kernel = socket.socketpair(type=socket.SOCK_DGRAM)
    with kernel, pytest.MonkeyPatch.context() as patch:
        ours.setblocking(False)
        patch.setattr(netlink, "connect", lambda protocol: ours)
        for each in datagrams:
            kernel.send(each)
        return read()


def dump(*bodies):
    return b"".join(map(message, bodies)) + DONE


@given(pieces("(", ")", " ", "\n", ") R 9 ", "python", "é", most=6), st.lists(ids, min_size=49, max_size=49))
def test_no_name_of_a_process_shifts_its_counters(folder, name, fields):
    write(folder, {"stat": f"7 ({name}) D {' '.join(map(str, fields))}"})
    stat, field = read_stat(str(folder)), dict(enumerate(fields, start=4))  # numbered as in proc(5)
    assert (stat.name.decode(), stat.state, stat.ppid) == (name, "disk-sleep", field[4])
    assert (stat.cpu_s, stat.reaped_s) == ((field[14] + field[15]) / TICKS_PER_S, (field[16] + field[17]) / TICKS_PER_S)
    assert (stat.thread_count, stat.started_ticks, stat.mapped_bytes) == (field[20], field[22], field[23])


def test_a_cgroup_that_keeps_repeating_slurm_is_read_in_one_pass():
    assert parse_owner(f"0::/{'slurm' * 200_000}\n4:cpu:/slurm/uid_1/job_7").slurm_job == "7"


@costly
@given(counts | no_numbers, st.integers(0, 255), st.integers(0, 31))
def test_a_rocm_process_is_on_its_card_with_its_memory_or_an_unknown(folder, size, bus, slot):
    node = {"gpu_id": 9, "properties": f"simd_count 4\nlocation_id {bus << 8 | slot << 3}"}
    write(folder / "class/kfd/kfd/topology/nodes/1", node)
    write(folder / "class/kfd/kfd/proc/7", {"vram_9": size, "queues/0/gpuid": 9})
    address = f"0000:{bus:02x}:{slot:02x}.0"
    assert Kfd(folder).read([address])[address].usages[7].memory_bytes == (size if isinstance(size, int) else None)


@given(st.ip_addresses(), ids, counts, counts, st.sampled_from([0, 104, 136, 215, 216, 280]))
def test_a_socket_has_the_counters_that_its_kernel_knows(peer, inode, sent, received, info_bytes):
    info = struct.pack("=68xI48xQQ72xQ64x", 1500, sent, received, 3)[:info_bytes]
    body = struct.pack("=8x16s16s28xI", b"", peer.packed, inode) + attribute(5, b"\0") + attribute(2, info)
    found = answered(read_sockets, *((dump(body), DONE) if peer.version == 4 else (DONE, dump(body))))
    assert list(found) == [inode] * (info_bytes >= 136)
    for each in found.values():
        assert ipaddress.ip_address(each.peer) == (getattr(peer, "ipv4_mapped", None) or peer)
        assert (each.tx_bytes, each.rx_bytes, each.round_trip_s) == (sent, received, 0.0015)
        assert each.resent_bytes == (3 if info_bytes >= 216 else None)


@given(names, st.dictionaries(names, counts, max_size=4))
def test_an_rdma_port_has_its_counters_by_name(device, counters):
    listed = dump(netlink.number_attribute(1, 4) + attribute(2, f"{device}\0".encode()))
    entries = (
        attribute(82, f"{name}\0".encode()) + attribute(83, struct.pack("=Q", n)) for name, n in counters.items()
    )
    assert answered(lambda: nldev.read_counters(device, 1), listed, message(table(80, entries))) == counters


@given(st.lists(st.none() | ids | names, max_size=4))
def test_an_rdma_device_is_held_by_threads_by_modules_or_by_somebody_unseen(owners):
    def entry(owner):
        return (
            attribute(29, f"{owner}\0".encode()) if isinstance(owner, str) else netlink.number_attribute(28, owner or 0)
        )

    listed = dump(netlink.number_attribute(1, 4) + attribute(2, b"rxe0\0"))
    found = answered(nldev.read_owners, listed, dump(table(46, map(entry, owners))))
    assert found == {"rxe0": {(None, each) if isinstance(each, str) else (each, None) for each in owners}}
