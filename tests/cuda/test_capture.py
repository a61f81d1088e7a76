"""Captures of PyTorch's CUDA build. The GPU is simulated and has no CUPTI, so this shows only what Kineto is told."""

import pytest

from tests import needs
from tests.running import MLTOP
from tests.standin.cuda import SimulatedNode
from tests.steering import capture

pytestmark = pytest.mark.live

JOB = """
import ctypes, select, sys, torch
getenv, x, stops = ctypes.CDLL(None).getenv, torch.ones(64, 64, device="cuda"), []
getenv.restype = ctypes.c_char_p
switch = lambda: getenv(b"TEARDOWN_CUPTI") == b"1"
disable = torch.autograd._disable_profiler
def stop():
    stops.append({"detaches": switch(), "gpu_idle": torch.cuda.current_stream().query()})
    return disable()
torch.autograd._disable_profiler = stop
while True:
    x @ x
    print(stops[-1:], switch(), flush=True)
    select.select([sys.stdin], [], []), input()
"""


def test_cupti_is_detached_once_the_gpu_rests_and_never_while_it_may_wait_for_this_job(programs, tmp_path):
    with SimulatedNode(tmp_path) as node:
        job = programs.start(MLTOP, "run", "--", needs.cuda_python(), "-c", JOB, env=node.job_env, text=True)

        def step():
            print(file=job.stdin, flush=True)
            return job.stdout.readline().strip()

        def note():
            return capture("--pid", job.pid, "--duration", 0.1)["processes"][0]["detail"]

        job.stdout.readline()
        assert "CUPTI is left attached" not in note()
        node.set_times(0, matmul=3600)
        assert step() == "[{'detaches': True, 'gpu_idle': True}] False"
        assert "CUPTI is left attached, as its GPU did not become idle" in note()
        node.set_times(0, matmul=0)
        assert step() == "[{'detaches': False, 'gpu_idle': False}] False"
