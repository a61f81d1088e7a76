"""The stand-in runtime behaves as CUDA and NCCL do, as far as the other tests rely on it. Its times are simulated."""

import json

import psutil
import pytest

from tests.running import Programs, eventually
from tests.standin.cuda import SimulatedNode
from tests.standin.driver import GIB

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    with SimulatedNode(folder, 2, memory_bytes=2 * GIB, matmul=0.2, collective=0.1) as node, Programs() as programs:
        node.set_clock(1, node.driver.gpus[1].max_sm_clock_mhz // 2)
        pids = node.start(programs, "cuda_probe.py", cwd=folder)
        listed = [[(each.pid, each.memory // GIB) for each in gpu.processes] for gpu in node.driver.gpus]
    seen = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
    return seen, pids, listed


def test_a_kernel_takes_the_time_that_its_gpu_is_given(probed):
    assert [rank["matmul"] for rank in probed[0]] == pytest.approx([0.2, 0.4], abs=0.04)


def test_a_collective_on_its_own_stream_overlaps_compute(probed):
    assert [probed[0][0][name] for name in ("in_turn", "overlapped")] == pytest.approx([0.3, 0.2], abs=0.04)


def test_a_graph_replays_its_kernels(probed):
    assert probed[0][0]["graph"] == pytest.approx(0.4, abs=0.04)


def test_small_collectives_move_real_data_also_in_groups(probed):
    first, second = probed[0]
    assert first["broadcast"] == second["broadcast"] == [2, 12]
    assert first["gathered"] == second["gathered"] == [1, 11, 2, 12]
    assert (first["received"], second["received"], first["alone"]) == ([2, 12], [1, 11], [1, 11])


def test_memory_runs_out_and_shows_in_the_driver(probed):
    seen, pids, listed = probed
    assert seen[0]["error"].startswith("CUDA out of memory. Tried to allocate 1024.00 MiB. GPU 0 has a total capacity")
    assert listed == [[(pid, 1)] for pid in pids]


def test_collectives_that_differ_spin_at_low_power_until_the_watchdog_ends_the_job(programs, tmp_path):
    (fault := tmp_path / "fault").write_text("")
    env = {"FAULT": fault, "TIMEOUT_S": 15, "TORCH_NCCL_DUMP_ON_TIMEOUT": 0, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 1}
    with SimulatedNode(tmp_path, 2) as node, (tmp_path / "log").open("w") as log:
        pids = node.start(programs, "cuda_train.py", "ddp", env=env, stderr=log, cwd=tmp_path)
        gpus = node.driver.gpus
        assert all(gpu.power_mw > 300_000 for gpu in gpus)
        fault.write_text("extra-collective 1")
        eventually(lambda: all(gpu.util == 100 and gpu.power_mw < 150_000 for gpu in gpus))
        eventually(lambda: all(psutil.Process(pid).status() == "zombie" for pid in pids), 120)
        eventually(lambda: not any(gpu.processes or gpu.util for gpu in gpus))
    assert "Watchdog caught collective operation timeout" in (tmp_path / "log").read_text()
