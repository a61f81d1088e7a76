"""The flight recorder as read from outside, against PyTorch's own dump of it."""

import contextlib
import json
import math
import select
import signal
import subprocess
import sys
from datetime import datetime

import psutil
import pytest
from msgspec.structs import replace

from mltop.collectors.interpreter import memory, reader
from mltop.collectors.interpreter.flight_recorder import ring, watch
from mltop.collectors.interpreter.flight_recorder.libraries import find_recorder_symbols
from mltop.collectors.interpreter.interpreter import Interpreter
from tests import needs, running
from tests.collectors.interpreter.test_foreign_memory import ROUNDS, Corrupter
from tests.running import JOBS, eventually, free_port
from tests.standin.cuda import SimulatedNode

pytestmark = pytest.mark.live
CAPACITY = 300
DTYPES = {"Float": "float32", "Long": "int64", "BFloat16": "bfloat16", "Byte": "uint8", "Half": "float16"}


class Job:
    """The ranks of recorded.py, and all that has been read of the first."""

    def __init__(self, programs, python, backend, env, size=2):
        group = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "OMP_NUM_THREADS": 1}
        group |= {"GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": CAPACITY, "SIMULATED_BLOCKING_SYNC": 1}
        env = {name: str(value) for name, value in (group | env).items()}
        self.ranks = [
            programs.start(python, JOBS / "recorded.py", backend, env=env | {"RANK": str(rank)}) for rank in range(size)
        ]
        self.release = tuple(self.answer()["release"])
        self.pid, self.backend = self.ranks[0].pid, backend
        self.python, self.watch = Interpreter(self.pid), watch.RecorderWatch(self.pid)
        programs.callback(self.python.memory.close)
        programs.callback(self.watch.close)
        self.entries, self.groups, self.problem = {}, (), None

    def tell(self, line):
        for rank in self.ranks:
            rank.stdin.write(f"{line}\n".encode())
            rank.stdin.flush()

    def answer(self):
        first, *_ = (next(line for line in rank.stdout if line.startswith(b"{")) for rank in self.ranks)
        return json.loads(first)

    def do(self, line):
        self.tell(line)
        return self.answer()

    def read(self, cores=1):
        self.watch.visit(self.python, cores)
        readings, self.problem = self.watch.take()
        for each in readings:
            assert each.backend == self.backend
            self.entries = ({} if each.restarted else self.entries) | {entry.id: entry for entry in each.entries}
            self.groups = self.groups if each.groups is None else each.groups
        return readings

    def pending(self):
        self.read()
        return [
            (each.op.name.partition(":")[2], each.op.input_elements) for each in self.entries.values() if each.pending
        ]

    def settle(self):
        """Waits until every call has been read and has ended, and compares them with the dump."""
        last = self.do("dump")["entries"][-1]["record_id"]
        eventually(lambda: not self.pending() and last in self.entries)
        recorded = self.do("dump")["entries"][1 - CAPACITY :]
        assert [as_read(self.entries[each["record_id"]]) for each in recorded] == [as_dumped(each) for each in recorded]


def as_read(entry):
    op = entry.op
    stack = [(frame.name.rpartition(".")[2], frame.file, frame.line) for frame in op.stack]
    ended_at = None if op.name.endswith(("->1", "<-1")) else entry.ended_at  # those of a batch take the batch's
    return *entry[:4], *op[:4], stack, op.thread, entry.issued_at, ended_at


def as_dumped(entry):
    p2p, dtypes = entry["is_p2p"], entry["input_dtypes"] + entry["output_dtypes"]
    ended_ns = None if p2p else entry["time_discovered_completed_ns"]
    return (
        entry["record_id"],
        entry["process_group"][0],
        entry["p2p_seq_id" if p2p else "collective_seq_id"],
        p2p,
        entry["profiling_name"],
        *(sum(map(math.prod, entry[side])) for side in ("input_sizes", "output_sizes")),
        DTYPES[dtypes[0]] if dtypes else None,
        [(frame["name"], frame["filename"], frame["line"]) for frame in reversed(entry["frames"])],
        entry["thread_name"],
        entry["time_created_ns"] / 1e9,
        ended_ns and ended_ns / 1e9,
    )


@pytest.fixture(autouse=True)
def _reads_at_each_visit(monkeypatch):
    monkeypatch.setattr(watch, "_READ_S", 0)


@pytest.fixture
def node(tmp_path):
    with SimulatedNode(tmp_path, gpus=2, collective=1e-5) as started:
        yield started


def follow_a_run(job, monkeypatch):
    job.read()
    assert (job.entries, job.problem) == ({}, None)

    job.do("mixed")
    job.settle()
    job.do("subgroups")
    job.settle()
    assert sorted(job.groups) == [
        ("0", "default_pg", (0, 1)),
        ("1", "only rank 0, with a long description", (0,)),
        ("3", "undefined", (0, 1)),
    ]
    assert [(each.entries, each.groups) for each in job.read()] == [((), None)]

    job.do("only 0")
    assert job.pending()[0] == ("all_reduce", 13)
    if job.backend == "nccl" and job.release != (2, 15):  # which takes a batch as ended once it is issued
        assert [name for name, _ in job.pending()[1:3]] == ["send 0->1", "recv 0<-1"]
    job.do("only 1")
    job.settle()

    # While the ring grows and wraps, each call's size follows from its number.
    first = max(each.number for each in job.entries.values() if not each.p2p) + 1
    job.tell(f"many {4 * CAPACITY}")
    while not select.select([job.ranks[0].stdout], [], [], 0.002)[0]:
        for entry in (entry for each in job.read() for entry in each.entries if entry.number >= first):
            assert (entry.op.input_elements, entry.op.stack[1].name) == (1 + (entry.number - first) % 7, "many")
    job.answer()
    monkeypatch.setattr(ring, "_STILL_S", 0)
    job.read()
    job.settle()

    # Without a budget only the newest are read, and the rest once the ring stands still.
    job.watch._credit = 0
    last = job.do("many 200")["entries"][-1]["record_id"]
    (short,), (whole,), (nothing,) = (job.read(cores=0) for _ in range(3))
    assert (short.after_gap, [each.id for each in short.entries]) == (True, [*range(last - 63, last + 1)])
    assert (whole.restarted, [each.id for each in whole.entries]) == (True, [*range(last - CAPACITY + 2, last + 1)])
    assert not nothing.restarted
    job.settle()


def test_nccl(programs, node, monkeypatch):
    job = Job(programs, needs.cuda_python(), "nccl", node.job_env)
    follow_a_run(job, monkeypatch)

    if job.release >= (2, 10):
        job.do("reset")
        job.do("many 5")
        job.read()
        job.settle()
        assert [*job.entries] == [*range(5)]


def test_gloo(programs, monkeypatch):
    job = Job(programs, sys.executable, "gloo", {})
    follow_a_run(job, monkeypatch)

    if job.release >= (2, 11):  # before, a call's own timeout goes unnoticed
        job.tell("overdue")
        eventually(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
        assert job.pending()
        job.ranks[0].send_signal(signal.SIGCONT)
        job.answer()
        job.do("time_out")
        assert job.pending() == [("all_reduce", 17)]

    # The reader's process needs no word from py-spy.
    with contextlib.closing(reader.Reader((), lambda file: True)) as own:
        key = job.pid, datetime.now()
        readings = eventually(lambda: own.read({key: False}, 0.5, []) and own.take_recorders().readings)[key]
    assert [each.op for each in readings[0].entries] == [each.op for each in job.entries.values()][1 - CAPACITY :]
    process = running.process(running.snapshot("--pid", job.pid, "--no-stacks", "--duration", 0.1), job.pid)
    assert (process["groups"], "--no-stacks" in process["groups_detail"]) == (None, True)

    with contextlib.closing(watch.RecorderWatch(job.pid)) as without_python:
        (reading,) = eventually(lambda: without_python.visit(None, 1) and without_python.take()[0])
    assert [each.op for each in reading.entries] == [each.op._replace(stack=()) for each in readings[0].entries]

    monkeypatch.setattr(memory.os, "pread", corrupter := Corrupter(0))
    for _ in range(ROUNDS // 4):
        corrupter.share = corrupter.chance.choice([0.002, 0.02, 0.2])
        job.watch._rings.clear()
        with contextlib.suppress(memory.Unreadable):
            job.watch.visit(job.python, 1)
    corrupter.share = 0

    # In a build that has one more field in each entry, no layout fits.
    table = ring.table()
    grown = tuple(replace(each, entry_size=each.entry_size + 8) for each in table.layouts)
    monkeypatch.setattr(ring, "table", lambda: replace(table, layouts=grown))
    with contextlib.closing(watch.RecorderWatch(job.pid)) as unknown:
        assert "unknown layout" in eventually(lambda: unknown.visit(None, 1) or unknown.take()[1])


def test_a_recorder_that_is_off_or_never_sees_an_end_is_not_read(programs, node):
    off = Job(programs, sys.executable, "gloo", {"TORCH_FR_BUFFER_SIZE": 0}, size=1)
    blocking = Job(programs, needs.cuda_python(), "nccl", node.job_env | {"TORCH_NCCL_BLOCKING_WAIT": 1}, size=1)
    for job, remedy in ((off, "TORCH_FR_BUFFER_SIZE=2000"), (blocking, "without TORCH_NCCL_BLOCKING_WAIT")):
        if job is blocking and job.release >= (2, 15):  # there, the variable leaves the recorder alone
            continue
        job.do("many 3")
        assert remedy in eventually(lambda job=job: job.read() or job.problem)
        assert not job.read()


LIBRARY = """
namespace c10 { struct Event; }
namespace c10d {
template <class T> struct FlightRecorder { static auto get() { static void* instance; return &instance; } };
}
extern "C" __attribute__((visibility("default"))) void* where() { return c10d::FlightRecorder<c10::Event>::get(); }
"""
LOADER = """import ctypes, sys
where = ctypes.CDLL(sys.argv[1]).where
where.restype = ctypes.c_void_p
print(where(), flush=True)
input()
"""


def load_library(programs, path, *flags, env=None):
    """Returns a process with a library that has only the recorder's symbol, and that symbol's address."""
    command = [needs.program("c++"), "-shared", "-fPIC", "-fvisibility=hidden", *flags, "-o", path, "-xc++", "-"]
    subprocess.run(command, input=LIBRARY, text=True, check=True)
    process = programs.start(sys.executable, "-c", LOADER, path, env=env)
    return process.pid, int(process.stdout.readline())


def test_a_library_is_found_after_another_has_taken_its_name(programs, tmp_path):
    needs.root()
    pid, address = load_library(programs, path := tmp_path / "libtorch_cpu.so")
    path.unlink()
    path.write_bytes(b"a newer release")
    assert find_recorder_symbols(pid) == ({"gloo": address}, None)


@pytest.mark.parametrize("env", [{"WORLD_SIZE": "2"}, {}], ids=["a rank", "alone"])
def test_a_stripped_library_is_a_problem_only_for_a_rank(programs, tmp_path, env):
    pid, _ = load_library(programs, tmp_path / "libtorch_cpu.so", "-s", env=env)
    with contextlib.closing(watch.RecorderWatch(pid)) as recorders:
        recorders.visit(None, 1)
        recorders._search.join()
        assert ("is stripped" in (recorders.take()[1] or "")) == bool(env)
