"""A real PyTorch loop on simulated GPUs, which queue kernels as CUDA does."""

import os
import signal
import time

import pytest

from tests.jobs.truth import marked_site
from tests.running import process
from tests.standin.device import SimulatedNode


def watch(node):
    pids = ",".join(map(str, node.pids))
    found = node.json("--pid", pids, "--sysfs", node.sysfs, "--sample-budget", 50)
    return [process(found, pid) for pid in node.pids], found


@pytest.mark.parametrize(("way", "phase"), [("item", "sync"), ("copy", "transfer")])
def test_a_steps_device_time_lands_on_the_line_that_waits(programs, tmp_path, way, phase):
    with SimulatedNode(tmp_path, matmul=0.03) as node:
        node.start(programs, "device_loop.py", "--waits-in", way)
        (rank,), found = watch(node)
    top = rank["profile"]["ops"][0]
    assert (top["phase"], top["site"]) == (phase, marked_site("device_loop.py", way))
    assert top["pct"] > 70
    assert found["gpus"][0]["sm_active_pct"] > 70


def test_without_a_wait_the_full_queue_holds_the_host_in_its_ops(programs, tmp_path):
    with SimulatedNode(tmp_path, gpm=False) as node:
        node.start(programs, "device_loop.py", "--waits-in", "queue")
        (rank,), found = watch(node)
    assert rank["profile"]["phases"]["sync"] == 0
    assert (found["gpus"][0]["util_pct"] > 90, found["gpus"][0]["sm_active_pct"]) == (True, None)


def test_a_rank_that_waits_for_a_peer_looks_busy_and_is_not(programs, tmp_path):
    with SimulatedNode(tmp_path, ranks=2) as node:
        node.start(programs, "device_loop.py", "--slow-loader", 1)
        (waiting, late), found = watch(node)
        assert late["profile"]["phases"]["data"] > 50 < waiting["profile"]["phases"]["sync"]
        assert waiting["profile"]["phases"]["communication"] < 5, "collectives return at once"
        assert waiting["collective_pct"] is None
        assert found["gpus"][0]["util_pct"] > 80 > 50 > found["gpus"][1]["util_pct"]
        assert found["host"]["rdma_tx_bytes_per_s"] > 0

        os.kill(late["pid"], signal.SIGSTOP)
        time.sleep(2)
        (waiting, _), found = watch(node)
    gpu = found["gpus"][0]
    assert (gpu["util_pct"] > 95, gpu["power_w"] < 150, gpu["tensor_active_pct"]) == (True, True, 0)
    assert (waiting["state"], found["host"]["rdma_tx_bytes_per_s"]) == ("running", 0)
