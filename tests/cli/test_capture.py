"""`mltop capture` on real jobs."""

import gzip
import json
import os
import signal
import subprocess
import sys
import threading
from datetime import datetime
from pathlib import Path

import psutil
import pytest

from mltop.collectors.capture import request
from mltop.collectors.traces.reader import read_trace
from mltop.hook.mltop_capture.protocol import EDGE
from mltop.model.readings import SourceError
from tests import needs
from tests.running import MLTOP, Programs, eventually, run
from tests.steering import Steered, capture, flops_in_a_step

pytestmark = pytest.mark.live

IS_PROFILING = "torch.autograd._profiler_enabled()"
COUNTS_SIGURG = """
import signal
heard = []
signal.signal(signal.SIGURG, lambda *_: heard.append(1))
print(flush=True)
input()
print(len(heard))
"""
LAUNCHER = """
import os, sys, time, torch, torch.distributed as dist
torch.set_num_threads(1)
def work(rank):
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
    while True:
        time.sleep(0.05 if rank else 0.002)  # so rank 0 is nearly always in the collective, where no capture starts
        dist.all_reduce(torch.ones(128, 128) @ torch.ones(128, 128))
        if rank == 0 and sys.stdout:
            sys.stdout = print(flush=True)
torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""
JAX = """
import jax, jax.numpy as jnp
@jax.jit
def square(x): return jnp.sort(x @ x)
step = lambda: square(jnp.ones((128, 128))).block_until_ready()
"""
TENSORFLOW = """
import tensorflow as tf
square = tf.function(lambda x: x @ x)
step = lambda: tf.nn.relu(square(tf.ones((128, 128))))
"""
FORKS = """
import os
if not (child := os.fork()):
    with torch.profiler.profile() as own:
        torch.ones(3).neg()
    os._exit(sum(each.name == "aten::neg" for each in own.events()))
_, status = os.waitpid(child, 0)
"""
SLEEPS = "import select, sys; print(flush=True); select.select([sys.stdin], [], []); print(input())"
LOOP = "import time\nstep(); print(flush=True)\nwhile True: step(); time.sleep(0.005)"


@pytest.fixture(scope="module")
def spool(tmp_path_factory):
    return tmp_path_factory.mktemp("spool")


@pytest.fixture(scope="module")
def shared_job(spool):
    with Programs() as programs:
        job = Steered(programs, env={"TMPDIR": str(spool)})
        job.process.send_signal(signal.SIGSTOP)
        yield job


@pytest.fixture
def job(shared_job, spool):
    """It runs only during its tests, and each must leave it training, without a profiler or a file."""
    shared_job.process.send_signal(signal.SIGCONT)
    yield shared_job
    eventually(lambda: not shared_job.ask(IS_PROFILING) and not list(spool.glob("mltop-*")))
    assert list(Path("/dev/shm").glob(f"mltop-*-{shared_job.pid}")) == []
    shared_job.process.send_signal(signal.SIGSTOP)


def ask(pid, duration_s=0.2):
    return request.Request(psutil.Process(pid), duration_s, threading.Event())


def edges_in(path):
    with path.open("rb") as file:
        return sorted(span.start_ns for span in read_trace(file).spans if getattr(span, "name", None) == EDGE)


def refusal(pid):
    asked = ask(pid)
    with pytest.raises(SourceError) as refused:
        asked.arm()
    asked.close()
    return refused.value.gap


def test_times_are_pytorchs_own_and_the_job_computes_what_it_would_have(job, tmp_path):
    job.do("keep_result()")
    result = capture("--pid", job.pid, "--duration", 1, "-o", tmp_path / "trace.json.gz")
    theirs, ours = job.ask("own_table()"), {op["name"]: op for op in result["ops"]}
    assert {name: op["calls"] for name, op in ours.items()} == {name: op["calls"] for name, op in theirs.items()}
    for name, op in theirs.items():
        assert ours[name]["self_s"] == pytest.approx(op["self_s"], rel=0.05, abs=1e-4), name
    assert ours["aten::mm"]["total_s"] == pytest.approx(theirs["aten::mm"]["total_s"], rel=0.05)
    assert (ours["aten::mm"]["device_s"], result["kernels"], result["roofline"]["mfu_pct"]) == (None, [], None)
    assert flops_in_a_step(result) == job.ask("flops_in_a_step()")
    assert job.ask("losses == losses_again()")

    assert json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    from_file = capture("--trace", tmp_path / "trace.json.gz", "--peak-tflops", 2)
    partly = run("capture", "--trace", tmp_path / "trace.json.gz", "--trace", tmp_path / "absent.json")
    assert (partly.returncode, partly.stderr) == (1, "mltop: the result is incomplete: 1 file could not be read\n")
    assert "aten::" in partly.stdout
    assert from_file["ops"] == result["ops"]
    assert len(edges_in(tmp_path / "trace.json.gz")) == 2
    assert from_file["roofline"]["mfu_pct"] == pytest.approx(result["roofline"]["flops_per_s"] / 2e10, abs=0.01)


def test_the_capture_ends_though_mltop_is_killed(job, programs, spool):
    mltop = programs.start(MLTOP, "capture", "--pid", job.pid, "--duration", 30)
    eventually(lambda: job.ask(IS_PROFILING))
    assert list(spool.glob("mltop-*")) == []
    mltop.kill()
    eventually(lambda: not job.ask(IS_PROFILING), timeout_s=20)


def test_the_capture_ends_on_time_though_mltop_is_silent(job):
    asked = ask(job.pid)
    asked.arm()
    asked.start()
    eventually(lambda: not job.ask(IS_PROFILING))
    assert b"aten::mm" in asked.receive().trace.read()
    asked.close()


def test_a_flood_of_tiny_ops_ends_the_capture_and_the_job_gets_its_memory_back(job):
    def held_bytes():
        memory = psutil.Process(job.pid).memory_info()
        return memory.rss - memory.shared

    capture("--pid", job.pid, "--duration", 0.1)
    job.do("heap = sys.modules['mltop_capture.heap']; kept, heap.BYTES_PER_S = heap.BYTES_PER_S, 800_000")
    job.do("one = torch.ones(1); flood = lambda: [one.add_(0) for _ in range(60_000)]")
    before, asked = held_bytes(), ask(job.pid, 30)
    asked.arm()
    asked.start()
    job.do("flood()")
    note = asked.receive().note
    asked.close()
    job.do("heap.BYTES_PER_S = kept")
    assert "the job ran so many ops" in note
    eventually(lambda: held_bytes() < before + 80e6)


def test_a_capture_ends_when_memory_runs_short(job, monkeypatch):
    asked = ask(job.pid, 30)
    asked.arm()
    asked.start()
    memory = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=5_000_000))
    note = asked.receive().note
    asked.close()
    assert note.endswith("to 5 MB, and stopping the profiler takes more.")


def test_a_job_that_profiles_itself_is_left_to_it(job):
    job.do("own = torch.profiler.profile(); own.start(); step()")
    assert "already being profiled" in refusal(job.pid).detail
    assert job.do("own.stop(); answer = any(each.name == 'aten::mm' for each in own.events())")


def test_a_capture_makes_way_for_the_jobs_own_profiler(job):
    asked = ask(job.pid, 30)
    asked.arm()
    asked.start()
    assert "already being profiled" in refusal(job.pid).detail
    job.do("own = torch.profiler.profile(); own.start(); step(); own.stop()")
    assert job.ask("any(each.name == 'aten::mm' for each in own.events())")
    assert asked.receive().note == "It ended early, because the job started a profiler of its own."
    asked.close()


def test_a_child_forked_in_mid_capture_can_profile_itself(job):
    asked = ask(job.pid, 30)
    asked.arm()
    asked.start()
    job.do(f"exec({FORKS!r})")
    asked.close()
    assert job.ask("os.waitstatus_to_exitcode(status)") == 1


def test_a_hung_job_is_named_as_such_and_can_be_captured_later(job, monkeypatch, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    job.do("import ctypes, os; open_in_c = ctypes.CDLL(None).open")
    job.do(f"print(0, flush=True); open_in_c({bytes(pipe)!r}, os.O_RDONLY)")
    eventually(lambda: psutil.Process(job.pid).status() == psutil.STATUS_SLEEPING)
    with monkeypatch.context() as patch:
        patch.setattr(request, "ANSWER_S", 0.7)
        gap = refusal(job.pid)
    assert (gap.state, gap.detail.endswith(f"mltop why --pid {job.pid}")) == ("stalled", True)
    pipe.open("w").close()
    assert job.hear() is None
    asked = ask(job.pid)
    assert asked.arm() == "pytorch"
    asked.close()


def test_a_job_without_room_for_the_trace_says_so(job, spool):
    job.do("import os; os.environ['TMPDIR'] = '/proc'")
    assert "/proc has 0 MB free" in refusal(job.pid).detail
    job.do(f"os.environ['TMPDIR'] = {str(spool)!r}")


def test_a_disk_that_fills_with_the_trace_is_emptied_again(job, spool, tmp_path):
    needs.namespaces()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=30m", "tmpfs", tmp_path], check=True)
    try:
        job.do(f"import os; os.environ['TMPDIR'] = {str(tmp_path)!r}")
        asked = ask(job.pid, 0.5)
        asked.arm()
        (tmp_path / "checkpoint").write_bytes(bytes(30 * 2**20 - 8192))
        asked.start()
        with pytest.raises(SourceError, match="filled up with its trace, now removed"):
            asked.receive()
        asked.close()
        assert [each.name for each in tmp_path.iterdir()] == ["checkpoint"]
    finally:
        job.do(f"os.environ['TMPDIR'] = {str(spool)!r}")
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_an_error_in_the_profiler_does_not_reach_the_job(job):
    job.do("kind = torch.autograd.profiler.profile; kept = kind._prepare_trace; kind._prepare_trace = lambda _: 1 / 0")
    gap = refusal(job.pid)
    job.do("kind._prepare_trace = kept")
    assert (gap.state, gap.detail.endswith("ZeroDivisionError: division by zero")) == ("failed", True)


def test_the_jobs_signal_handlers_work_during_a_capture(job):
    job.do("import signal; heard = []; signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))")
    asked = ask(job.pid, 30)
    asked.arm()
    asked.start()
    job.process.send_signal(signal.SIGUSR1)
    eventually(lambda: job.ask("heard") == [1])
    asked.close()


def test_a_launchers_ranks_are_captured_together(programs, tmp_path):
    launcher = programs.ready(MLTOP, "run", "--", sys.executable, "-c", LAUNCHER, tmp_path / "meeting")
    result = capture("--pid", launcher.pid, "--duration", 0.5, "-o", tmp_path / "trace.json")
    ranks = [each for each in result["processes"] if each["rank"] is not None]
    assert [(each["rank"], each["trace"]) for each in ranks] == [(n, f"{tmp_path}/trace.rank{n}.json") for n in (0, 1)]
    first, last = sorted(datetime.fromisoformat(each["time"][:-1]).timestamp() for each in ranks)
    assert last < first + min(each["window_s"] for each in ranks)
    calls = [op["calls"] for each in (result, *ranks) for op in each["ops"] if op["name"] == "c10d::allreduce_"]
    assert calls[0] == calls[1] + calls[2]


@pytest.mark.parametrize(
    ("framework", "code", "ops"),
    [("jax", JAX, ["PjitFunction(square)", "sort"]), ("tensorflow", TENSORFLOW, ["MatMul", "Relu"])],
    ids=["jax", "tensorflow"],
)
def test_other_frameworks_return_their_ops(programs, tmp_path, framework, code, ops):
    needs.package(framework)
    job = programs.ready(MLTOP, "run", "--", sys.executable, "-c", code + LOOP)
    result = capture("--pid", job.pid, "--duration", 0.3, "-o", tmp_path / "trace.gz")
    assert result["processes"][0]["framework"] == framework
    assert [name for name in ops if not any(name in op["name"] and op["self_s"] for op in result["ops"])] == []
    first, last = edges_in(tmp_path / "trace.gz")
    assert last - first >= 0.15e9
    assert job.poll() is None


@pytest.mark.parametrize("version", ["3.8", "3.14"])
def test_the_hook_answers_in_any_python_and_leaves_a_waiting_call_alone(programs, tmp_path, version):
    (library := tmp_path / "libtorch.so").write_text("only its name counts")
    maps_it = f"import mmap, os; kept = mmap.mmap(os.open({str(library)!r}, os.O_RDWR), 0); "
    job = programs.ready(MLTOP, "run", "--", needs.python(version), "-c", maps_it + SLEEPS)
    assert refusal(job.pid).detail == "It has not started to use PyTorch, JAX or TensorFlow."
    assert job.communicate(b"typed\n")[0] == b"typed\n"


def test_a_supervisor_without_a_framework_is_not_woken(programs):
    job = programs.ready(MLTOP, "run", "--", sys.executable, "-c", "import signal; print(flush=True); signal.pause()")
    assert refusal(job.pid).detail == "It has not loaded PyTorch, JAX or TensorFlow."
    assert job.poll() is None


@pytest.mark.parametrize(("prefix", "cause"), [((), "not started through"), ((MLTOP, "run"), "has taken SIGURG")])
def test_a_process_whose_signal_is_not_the_hooks_gets_none(programs, prefix, cause):
    job = programs.ready(*prefix, sys.executable, "-c", COUNTS_SIGURG)
    done = run("capture", "--pid", job.pid)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr
    assert f"mltop --pid {job.pid} --native" in done.stderr
    assert job.communicate(b"\n")[0] == b"0\n"


def test_not_even_root_can_ask_another_users_job(programs):
    needs.root()
    job = programs.ready(MLTOP, "run", "--", sys.executable, "-c", f"import os, select; os.setuid(65534); {SLEEPS}")
    gap = refusal(job.pid)
    assert (gap.state, "sudo -u nobody" in gap.detail) == ("denied", True)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ((), 2, "Say what to capture"),
        (("--trace", "a", "--pid", 1), 2, "--trace reads a file"),
        (("--trace", "a", "--html", "./a"), 2, "would overwrite the trace"),
        (("--pid", 1, "-o", "/nowhere/trace"), 1, "its folder is missing"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_before_the_job_is_asked(arguments, status, words):
    done = run("capture", *arguments)
    assert (done.returncode, words in done.stderr) == (status, True)
