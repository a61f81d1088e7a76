"""`--format gpustat` beside the real gpustat, on one driver."""

import json
import os
import subprocess
import sys
from datetime import datetime

import psutil
import pytest

from tests.standin import cards
from tests.standin.driver import DRIVER_NOT_LOADED, GIB, GPU_IS_LOST, MIB, Fault, Gpu, Mig, Proc
from tests.standin.node import CLIENT, Node, client

pytestmark = pytest.mark.live

FORMAT = ("--format", "gpustat")
# These move between two runs, so only their types are compared.
MOVING = ("query_time", "cpu_percent", "cpu_memory_usage")


def comparable(value):
    """Unlike a dict's own equality, this tells key orders apart, and 1 from 1.0."""
    if isinstance(value, dict):
        return [(key, type(each) if key in MOVING else comparable(each)) for key, each in value.items()]
    return list(map(comparable, value)) if isinstance(value, list) else repr(value)


def compare(node):
    command = [sys.executable, "-m", "gpustat", "--json"]
    theirs = json.loads(subprocess.check_output(command, env=os.environ | node.env, timeout=120))
    ours = node.json(*FORMAT)
    assert comparable(ours) == comparable(theirs)
    return ours, theirs


def test_healthy_cards_and_their_processes_read_as_in_gpustat(tmp_path, programs):
    first, second = client(programs, "--lr", "3e-4", "naïve 模型").pid, client(programs).pid
    listed = [Proc(second, 5 * GIB + MIB - 1, kind="C+G"), Proc(first, None), Proc(2**22)]
    busy = Gpu(util=97, encoder_util=3, decoder_util=4, fan=55, power_mw=312_999, processes=listed)
    ours, theirs = compare(Node(tmp_path, busy, Gpu(), Gpu(processes=[Proc(first, 0, kind="G")])))
    assert [[each["pid"] for each in gpu["processes"]] for gpu in ours["gpus"]] == [[second, first], [], [first]]
    mine, its = (each["gpus"][0]["processes"][0]["cpu_memory_usage"] for each in (ours, theirs))
    assert mine == pytest.approx(its, rel=0.2)
    mine, its = (datetime.fromisoformat(each["query_time"]) for each in (ours, theirs))
    assert abs((mine - its).total_seconds()) < 300


def test_divided_lost_unified_and_figureless_cards_read_as_in_gpustat(tmp_path, programs):
    pid = client(programs).pid
    figures = ("util", "encoder_util", "decoder_util", "temperature_c", "power_mw", "power_limit_mw", "memory_total")
    gpus = [
        Gpu(migs=[Mig(2, processes=[Proc(pid)]), Mig(3)]),
        Gpu(faults={"*": Fault(GPU_IS_LOST)}),
        Gpu(name="NVIDIA GB10", memory_total=None, processes=[Proc(pid)]),
        Gpu(processes=None, gpm=None, **dict.fromkeys(figures)),
    ]
    ours, _ = compare(Node(tmp_path, *gpus))
    assert [gpu.get("memory.total") for gpu in ours["gpus"]] == [81559, None, None, None]


def test_captured_cards_read_as_in_gpustat(tmp_path, programs):
    cards.capture("tesla-t4")
    gpus = [cards.load(path) for path in cards.captures()]
    pid = client(programs).pid
    for gpu in gpus:
        # Old drivers lack the call that gives the reservation. Here it would exist and fail, and gpustat then gives up.
        gpu.memory_reserved = gpu.memory_reserved or 0
        # A captured PID could be anyone's here.
        for device in (gpu, *gpu.migs):
            device.processes = [Proc(pid, each.memory, kind=each.kind) for each in device.processes[:1]]
    ours, _ = compare(Node(tmp_path, *gpus))
    assert len(ours["gpus"]) == len(gpus)


def test_a_child_that_uses_a_gpu_is_listed_beside_its_parent(tmp_path, programs):
    parent = programs.ready(sys.executable, "-c", f"import os; os.fork(); {CLIENT}")
    (child,) = psutil.Process(parent.pid).children()
    ours, _ = compare(Node(tmp_path, Gpu(processes=[Proc(parent.pid), Proc(child.pid)])))
    assert len(ours["gpus"][0]["processes"]) == 2


def test_unlike_gpustat_it_masks_secrets_and_prints_one_line(tmp_path, programs):
    pid = client(programs, "--api-key", "hunter2").pid
    (line,) = Node(tmp_path, Gpu(processes=[Proc(pid)])).run("--json", *FORMAT).stdout.splitlines()
    assert json.loads(line)["gpus"][0]["processes"][0]["full_command"][-2:] == ["--api-key", "***"]


def test_without_a_driver_the_json_is_valid_and_the_reason_goes_to_stderr(tmp_path):
    done = Node(tmp_path, faults={"nvmlInit*": Fault(DRIVER_NOT_LOADED)}).run("--json", *FORMAT, "--sysfs", tmp_path)
    assert (done.returncode, json.loads(done.stdout)["gpus"]) == (0, [])
    assert "modprobe nvidia" in done.stderr
