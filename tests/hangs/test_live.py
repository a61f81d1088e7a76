"""mltop on real jobs of PyTorch's CUDA build while they hang, and after their timeout. Only the GPUs are simulated."""

import contextlib
import pickle

import pytest

from tests.hangs.cases import Case
from tests.hangs.hanging import HangingJob, Hosts
from tests.hangs.scoring import alarms, mistakes
from tests.hangs.stored import judge
from tests.running import eventually

pytestmark = pytest.mark.live

ASLEEP = {"SIMULATED_BLOCKING_SYNC": 1}


@pytest.fixture(scope="module")
def host():
    with Hosts("nccl") as hosts:
        yield hosts


def await_right_verdict(watcher, job, numbers):
    found = []
    for _, found in alarms(watcher, job, seconds=90):
        # The line's text is read a tick later than the line.
        if found and found[0]["code"] and not mistakes(job.case, found[0], numbers):
            return found[0]
    raise AssertionError(f"the last findings were {found}")


def is_whole(path):
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        return bool(pickle.loads(path.read_bytes()))
    return False


def test_a_module_that_one_rank_of_a_mesh_skipped_before_mltop_started(host, tmp_path, programs):
    with HangingJob(host, Case("nccl", "fsdp2-tp", 4, "skipped-module", 0), tmp_path, ASLEEP) as job:
        numbers = job.plant()
        finding = await_right_verdict(programs.watcher(*job.target, env=job.env), job, numbers)
    assert (finding["pids"], finding["code"].partition("  #")[0]) == (job.pids[:1], "features = block(features)")


def test_the_dumps_that_the_watchdog_writes(host, tmp_path):
    variables = ASLEEP | {"TIMEOUT_S": 3, "XDG_CACHE_HOME": tmp_path}
    with HangingJob(host, Case("nccl", "ddp", 2, "dtype", 0), tmp_path, variables) as job:
        numbers = job.plant()
        eventually(lambda: sum(map(is_whole, tmp_path.glob("torch/comm_lib_trace_rank_*"))) == 2, 60)
    assert mistakes(job.case, judge(tmp_path / "torch")[0], numbers, from_dumps=True) == []


def test_an_extra_collective_on_the_second_of_two_hosts(tmp_path, programs):
    case = Case("nccl", "ddp", 4, "extra-collective", 3)
    with Hosts("nccl", 2) as hosts, HangingJob(hosts, case, tmp_path, ASLEEP) as job:
        watcher = programs.watcher(*job.target)
        assert watcher.stdout.readline()
        finding = await_right_verdict(watcher, job, job.plant())
    assert (finding["host"], finding["pids"]) == ("node2", job.pids[3:])
