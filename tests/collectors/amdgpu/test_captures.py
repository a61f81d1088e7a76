"""Files from real machines, which are not part of the repository."""

import os
import shutil
import tarfile
from pathlib import Path

import pytest

from mltop.collectors.amdgpu.collector import AmdgpuCollector
from mltop.model.gpu import Gpu
from tests.standin.amd import GIB, write

pytestmark = pytest.mark.skipif(not os.environ.get("MLTOP_CAPTURES"), reason="MLTOP_CAPTURES is not set")
CAPTURES = Path(os.environ.get("MLTOP_CAPTURES", ""))


def test_a_real_vega_has_unknowns_exactly_where_it_lacks_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("mltop.collectors.amdgpu.collector.ANSWER_TIMEOUT_S", 20)
    (reading,) = AmdgpuCollector(CAPTURES / "amd-sysfs/sys", tmp_path).read()
    assert reading.clients is None
    assert reading.gpu == Gpu(
        index=0,
        uuid="GPU-0123456789abcdef",
        name="AMD GPU 687f",
        vendor="amd",
        detail=reading.gpu.detail,
        activity_detail=reading.gpu.activity_detail,
        pci_bus_id="0000:09:00.0",
        util_pct=4,
        memory_used_bytes=1490378752,
        memory_total_bytes=8573157376,
        sm_clock_mhz=852,
        sm_clock_max_mhz=1630,
        memory_clock_mhz=167,
        memory_clock_max_mhz=945,
        pcie_generation=3,
        pcie_generation_max=3,
        pcie_width=16,
        pcie_width_max=16,
        pcie_replays=0,
    )


@pytest.mark.parametrize(
    ("name", "buses", "architecture", "nodes", "occupancy"),
    [
        ("topo-mi210-xgmi-pcie", "0:03 0:26 0:43 0:63 0:83 0:a3 0:c3 0:e3", "gfx90a", [1] * 8, 18.3),
        ("topo-mi300-cpx", "0:05 0:27 0:47 0:65 0:85 0:a7 0:c7 0:e5", "gfx942", [8] * 7 + [7], 50),
        ("topology-parsing-mi308", "0:0a 0:80 0:a4 0:c8 1:0b 1:81 1:a5 1:c9", "gfx942", [4] * 8, 95),
    ],
)
def test_real_topologies_fold_into_eight_gpus(machine, read, name, buses, architecture, nodes, occupancy):
    """The cards and the process are synthetic, and so is `gpu_id` where the capture left it out."""
    for bus in buses.split():
        machine.add_card(f"000{bus}:00.0", "74a1", vram_gib=64, pcie="16.0")
    shutil.rmtree(machine.kfd / "topology")
    with tarfile.open(CAPTURES / f"amd-kfd/{name}.tar.gz") as archive:
        files = {
            "/".join(parts[-2:]): archive.extractfile(member).read()
            for member in archive
            if member.isfile() and (parts := member.name.split("/"))[-3:-2] == ["nodes"]
        }
    for number in {path.partition("/")[0] for path in files}:
        gpu_id = int(files.setdefault(f"{number}/gpu_id", f"7{number}".encode()))
        write(machine.kfd / "proc/10", {f"vram_{gpu_id}": GIB, f"stats_{gpu_id}/cu_occupancy": 19})
    write(machine.kfd / "topology/nodes", files)
    readings = read()
    assert [each.clients[0].memory_bytes // GIB for each in readings] == nodes
    assert {(each.gpu.name, each.gpu.sm_occupancy_pct) for each in readings} == {
        (f"AMD GPU 74a1 ({architecture})", occupancy)
    }
