import sys

import pytest

from tests import needs
from tests.jobs.truth import marked_site, shares_during, tolerance
from tests.running import eventually, snapshot

pytestmark = pytest.mark.live

SLOW_DATASET = """\
import time, torch
class Slow(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.2)
            yield 1
for batch in torch.utils.data.DataLoader(Slow(), num_workers=1):
    print(flush=True)
"""
SERVER = """
import asyncio, queue, sys, threading, torch
torch.set_num_threads(1)
model, inbox = torch.nn.Linear(1024, 1024), queue.Queue()
def infer():
    while True:
        request = inbox.get()
        model(request)
        inbox.put(request)
threading.Thread(target=infer, name="inference", daemon=True).start()
if sys.argv[1] == "busy":
    inbox.put(torch.ones(512, 1024))
print(flush=True)
asyncio.run(asyncio.sleep(600))
"""


def watch(job, timers, seconds=8):
    """The job's process, once its phases have been checked against its timers."""
    found = snapshot("--pid", job.pid, "--duration", seconds)
    written = timers.stat().st_size
    eventually(lambda: timers.stat().st_size > written)  # the job writes its timers at the end of a step
    (process,) = (each for each in found["processes"] if each["pid"] == job.pid)
    profile = process["profile"]
    true = shares_during(timers, found, profile)
    assert profile["phases"] == {
        phase: pytest.approx(true[phase], abs=tolerance(true[phase], profile["samples"])) for phase in profile["phases"]
    }
    assert profile["phases"]["other"] < 5
    return process


def ops(process):
    return {(op["name"], op["phase"], op["site"]) for op in process["profile"]["ops"]}


def test_a_hand_written_loop_with_recomputation_evaluation_and_checkpoints(programs, tmp_path):
    process = watch(programs.job("torch_transformer_job.py", tmp_path / "timers"), tmp_path / "timers")
    assert process["framework"] == "pytorch"
    assert {op[:2] for op in ops(process)} >= {("linear", "forward"), ("linear", "backward"), ("linear", "evaluation")}


def test_compiled_kernels_are_ops_and_running_them_is_not_compiling(programs, tmp_path):
    needs.program("g++")
    job = programs.job("torch_compile_job.py", tmp_path / "timers")
    process = watch(job, tmp_path / "timers", seconds=6)
    assert process["profile"]["phases"]["compile"] == 0
    assert ops(process) >= {
        ("addmm", "forward", marked_site("torch_compile_job.py", "forward")),
        ("mm", "backward", marked_site("torch_compile_job.py", "backward")),
    }
    assert any(name.startswith("cpp_fused") for name, _, _ in ops(process))


def test_waiting_for_data_leads_on_to_the_workers_slow_line(programs, tmp_path):
    script = tmp_path / "slow.py"
    script.write_text(SLOW_DATASET)
    job = programs.ready(sys.executable, script)
    (trainer,) = snapshot("--pid", job.pid, "--duration", 4)["processes"]
    assert trainer["profile"]["phases"]["data"] > 80
    (worker,) = trainer["workers"]
    slowest = worker["profile"]["ops"][0]
    assert (slowest["name"], slowest["phase"], slowest["site"]) == ("sleep", "data", f"{script}:5")


@pytest.mark.parametrize(
    ("state", "phase", "thread"), [("idle", "idle", "MainThread"), ("busy", "forward", "inference")]
)
def test_a_server_is_idle_until_its_inference_thread_has_work(programs, state, phase, thread):
    server = programs.ready(sys.executable, "-c", SERVER, state)
    profile = snapshot("--pid", server.pid, "--duration", 2)["processes"][0]["profile"]
    assert profile["thread"] == thread
    assert profile["phases"][phase] > 80
