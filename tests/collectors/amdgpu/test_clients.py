import os
import shutil

import pytest

from mltop.collectors.amdgpu import fdinfo
from mltop.model.readings import GpuClient
from tests.standin.amd import GIB, write

MS = 10**6


def pids(reading):
    return [client.pid for client in reading.clients]


def test_a_rocm_process_is_listed_where_it_has_memory_or_a_queue(machine, read):
    radeon, mi210 = machine.add_radeon(), machine.add_mi210()
    radeon.add_compute(10, 3 * GIB, queue=False)
    mi210.add_compute(20, 0)
    mi210.add_compute(30, 0, queue=False)
    first, second = read()
    assert first.clients == (GpuClient(pid=10, kinds=("compute",), memory_bytes=3 * GIB),)
    assert second.clients == (GpuClient(pid=20, memory_bytes=0, occupancy_pct=0),)
    machine.end_process(10)
    assert read()[0].clients == ()


def test_occupancy_is_smoothed_and_adds_up_to_the_devices(machine, read):
    card = machine.add_mi210()
    card.add_compute(10, compute_units=52)
    card.add_compute(20, compute_units=26)
    gpu = read()[0].gpu
    assert (gpu.sm_occupancy_pct, gpu.activity_source, gpu.sm_active_pct) == (75, "kfd", None)
    card.add_compute(10, compute_units=0)
    (reading,) = read(after_s=0.25)
    assert [client.occupancy_pct for client in reading.clients] == [25, 25]
    assert reading.gpu.sm_occupancy_pct == 50
    assert read(after_s=5)[0].gpu.sm_occupancy_pct == 25


def test_occupancy_is_zero_on_an_idle_instinct_and_unknown_on_a_radeon(machine, read):
    machine.add_radeon().add_compute(10)
    machine.add_mi210()
    found = [(each.gpu.sm_occupancy_pct, each.gpu.activity_source) for each in read()]
    assert found == [(None, None), (0, "kfd")]


def test_occupancy_stays_within_100_and_has_no_total_when_a_part_is_unknown(machine, read):
    card = machine.add_mi210()
    card.add_compute(10, compute_units=999)
    card.add_compute(20, compute_units=52)
    assert read()[0].gpu.sm_occupancy_pct == 100
    write(machine.kfd, {f"proc/20/stats_{card.gpu_ids[0]}/cu_occupancy": None})
    (reading,) = read()
    assert [reading.gpu.sm_occupancy_pct, *(each.occupancy_pct for each in reading.clients)] == [None, 100, None]


def test_partitions_add_up_under_their_physical_gpu(machine, read):
    machine.add_mi300("0000:05:00.0", partitions=8)
    card = machine.add_mi300("0001:05:00.0", partitions=8)
    card.add_compute(10, GIB, 38, partition=1)
    card.add_compute(10, 2 * GIB, 38, partition=7)
    card.add_compute(20, GIB, 38, partition=0)
    idle, busy = read()
    assert idle.clients == ()
    assert [(each.pid, each.memory_bytes, each.occupancy_pct) for each in busy.clients] == [
        (10, 3 * GIB, 25),
        (20, GIB, 12.5),
    ]
    assert busy.gpu.sm_occupancy_pct == 37.5


def test_a_gpu_that_kfd_hides_has_unknown_processes(machine, read):
    machine.add_radeon(), machine.add_mi210()
    write(machine.kfd, {"topology/nodes/2/properties": None, "topology/nodes/2/gpu_id": None})
    seen, hidden = read()
    assert (seen.clients, hidden.clients, hidden.gpu.sm_occupancy_pct) == ((), None, None)
    assert "/dev/kfd" in hidden.gpu.detail


def test_without_kfd_only_graphics_clients_are_known(machine, read):
    card = machine.add_radeon()
    shutil.rmtree(machine.kfd)
    shutil.rmtree(machine.proc)
    assert read()[0].clients is None
    card.add_graphics(10)
    assert pids(read()[0]) == [10]


def test_a_graphics_client_has_a_busy_share_from_its_second_read(machine, read):
    def share(after_s=1, **engines):
        card.add_graphics(10, **engines)
        return read(after_s)[0].clients[0].sm_util_pct

    card = machine.add_radeon()
    card.add_graphics(10, gfx=900 * MS)
    assert read()[0].clients == (GpuClient(pid=10, kinds=("graphics",), memory_bytes=GIB),)
    assert share(0.25, gfx=1000 * MS, dec=250 * MS) == 40
    assert share(gfx=1100 * MS, compute=300 * MS) == 30
    assert share(gfx=1000 * MS, compute=300 * MS) == 0
    assert share(gfx=1200 * MS, compute=300 * MS) == 10
    assert share(gfx=9000 * MS, compute=300 * MS) == 100


def test_a_busy_share_is_divided_by_the_engines_capacity(machine, read):
    head = f"drm-driver:\tamdgpu\ndrm-client-id:\t1\ndrm-pdev:\t{machine.add_radeon().address}\n"
    for total in (0, 1000 * MS):
        text = f"{head}drm-resident-vram:\t3 MiB\ndrm-engine-compute:\t{total} ns\ndrm-engine-capacity-compute:\t4"
        machine.open_file(10, 5, "/dev/dri/card0", fdinfo=text)
        (client,) = read()[0].clients
    assert (client.sm_util_pct, client.memory_bytes) == (25, 3 * 2**20)


def test_a_client_counts_once_however_many_descriptors_share_it(machine, read):
    card = machine.add_radeon()
    card.add_graphics(10, GIB, fd=5, client=1)
    card.add_graphics(10, GIB, fd=6, client=1)
    card.add_graphics(10, 2 * GIB, fd=7, client=2)
    card.add_graphics(11, GIB, client=1, parent=10)
    assert [(each.pid, each.memory_bytes) for each in read()[0].clients] == [(10, 3 * GIB)]
    machine.end_process(10)
    assert [(each.pid, each.memory_bytes) for each in read()[0].clients] == [(11, GIB)]


def test_a_descriptor_that_was_handed_over_counts_for_its_receiver(machine, read):
    card = machine.add_radeon()
    for pid, parent in [(1, 0), (500, 1), (2000, 1900)]:
        card.add_graphics(pid, client=1, parent=parent)
    assert pids(read()[0]) == [2000]


def test_memory_in_both_lists_is_not_added_and_rocm_has_no_utilization(machine, read):
    used, unused = machine.add_radeon(), machine.add_mi210()
    used.add_compute(10, 5 * GIB)
    used.add_graphics(10, 6 * GIB)
    unused.add_graphics(10, 2**21, fd=6)
    machine.open_file(10, 3, "/dev/kfd")
    read()
    assert [each.clients for each in read()] == [(GpuClient(pid=10, memory_bytes=5 * GIB),), ()]
    used.add_graphics(10, 6 * GIB, gfx=MS)
    assert read()[0].clients == (GpuClient(pid=10, kinds=("compute", "graphics"), memory_bytes=5 * GIB),)


def test_in_a_container_a_rocm_process_is_found_by_its_descriptors(machine, read):
    used, unused = machine.add_radeon(), machine.add_mi210()
    used.add_compute(90210, 5 * GIB)
    used.add_graphics(10, 5 * GIB)
    unused.add_graphics(10, 2**21, fd=6)
    machine.open_file(10, 3, "/dev/kfd")
    read()
    first, second = read()
    assert first.clients == tuple(GpuClient(pid=pid, memory_bytes=5 * GIB) for pid in (10, 90210))
    assert second.clients == ()


@pytest.mark.parametrize("text", ["pos:\t0", "drm-driver:\ti915\ndrm-client-id:\t1005\ndrm-pdev:\t0000:03:00.0"])
def test_a_descriptor_that_now_means_something_else_is_dropped(machine, read, text):
    machine.add_radeon().add_graphics(10)
    read()
    machine.open_file(10, 5, "/dev/dri/renderD129", fdinfo=text)
    assert read()[0].clients == ()


def test_a_new_process_is_seen_at_once_and_a_new_descriptor_at_the_next_search(machine, read):
    card = machine.add_radeon()
    machine.open_file(10, 0, "/dev/null")
    read()
    card.add_graphics(10)
    card.add_graphics(20)
    assert pids(read()[0]) == [20]
    assert pids(read(after_s=10)[0]) == [10, 20]


def test_the_search_of_a_crowded_host_is_spread_over_reads_and_then_rests(machine, read, monkeypatch):
    card = machine.add_radeon()
    for pid in range(100, 130):
        machine.open_file(pid, 0, "/dev/null")
    card.add_graphics(130)
    links, real = [], os.readlink
    monkeypatch.setattr(os, "readlink", lambda path: links.append(str(path)) or real(path))
    monkeypatch.setattr(fdinfo, "LINKS_PER_READ", 20)
    counts = []
    for _ in range(6):
        links.clear()
        (reading,) = read()
        counts.append(sum("/fd/" in link for link in links))
    assert counts == [10, 10, 10, 1, 0, 0]
    assert pids(reading) == [130]
