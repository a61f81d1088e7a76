"""What the cluster screen costs, and how fast it answers keys. The nodes are simulated, with 8 GPUs and 8 ranks each.

mltop itself is real, in a terminal of 160x50, and reaches the nodes through --via. ssh's own cost is not included.
Run: python -m benchmarks.cluster [HOSTS ...]
Or, for `mltop record`: python -m benchmarks.cluster record HOSTS
"""

import contextlib
import fcntl
import itertools
import multiprocessing
import os
import pty
import random
import select
import shlex
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path

import psutil

from benchmarks import cluster_nodes
from benchmarks.cluster_nodes import HAND_OVER, name_of
from mltop.feeds.demo.script import RANKS
from mltop.model.rounds import time_of
from mltop.recording.reader import Recording
from tests.running import MLTOP

HOST_COUNTS = (32, 128, 512, 1280)
WIDTH, HEIGHT = 160, 50
# Memory is read last, when the pictures that can be stepped to have piled up.
WATCH_S, TOURS, RECORD_S = 30, 10, 60
# Each key, and text that is drawn only in answer to it. Enter opens a host.
TOUR = [(b"m", b"by SM"), (b"M", b"by UTIL"), (b"/", b"enter keep"), (b"\r", b"ranks/GPUs")]
TOUR += [(b"F", b"Advice"), (b"F", b"by UTIL"), (b"\r", b"Processes")]


class Screen:
    def __init__(self, command):
        self._terminal, inner = pty.openpty()
        fcntl.ioctl(inner, termios.TIOCSWINSZ, struct.pack("4H", HEIGHT, WIDTH, 0, 0))
        env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
        env |= {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8"}
        self.process = subprocess.Popen(command, stdin=inner, stdout=inner, stderr=inner, env=env)
        os.close(inner)

    def read(self, seconds, until=None):
        deadline, drawn = time.monotonic() + seconds, b""
        while (left_s := deadline - time.monotonic()) > 0 and not (until and until in drawn):
            if select.select([self._terminal], [], [], left_s)[0]:
                drawn += os.read(self._terminal, 2**16)
        assert not until or until in drawn, f"{until} was not drawn"

    def answer_s(self, key, text):
        self.read(random.uniform(0.1, 0.6))  # so that keys fall on every part of a round
        began = time.monotonic()
        os.write(self._terminal, key)
        self.read(30, text)
        return time.monotonic() - began

    def close(self):
        self.process.terminate()
        with contextlib.suppress(OSError):  # it has closed the terminal
            self.read(10)
        self.process.kill()
        self.process.wait()
        os.close(self._terminal)


@contextlib.contextmanager
def simulated_nodes(count, folder):
    """Yield mltop's options for them, and the running counts of rounds and of bytes sent."""
    ready, rounds, sent = multiprocessing.Event(), multiprocessing.RawValue("q"), multiprocessing.RawValue("q")
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        listener.bind(path := str(folder / f"nodes-{count}"))
        nodes = multiprocessing.Process(target=cluster_nodes.run, args=(listener, count, ready, rounds, sent))
        nodes.start()
        cleanup.callback(nodes.kill)
        assert ready.wait(300)
        via = shlex.join([sys.executable, "-S", "-I", "-c", HAND_OVER, path, "{host}"])
        yield ["--hosts", ",".join(map(name_of, range(count))), "--via", via], rounds, sent


def measure_recording(count):
    with tempfile.TemporaryDirectory() as folder, simulated_nodes(count, Path(folder)) as (options, _, _):
        run = Path(folder, "run")
        recorder = subprocess.Popen([MLTOP, "record", "-o", run, "--duration", str(RECORD_S), *options])
        usage = os.wait4(recorder.pid, 0)[2]
        times = [time_of(snapshots) for _, snapshots in Recording(run).rounds()]
    gaps = [(after - before).total_seconds() for before, after in itertools.pairwise(times)]
    print(
        f"{count} hosts: {len(times)} rounds, {statistics.mean(gaps):.2f} s apart and at most {max(gaps):.2f} s. "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU for {RECORD_S} s, start included."
    )


def measure(count, folder):
    with (
        simulated_nodes(count, folder) as (options, rounds, sent),
        contextlib.closing(Screen([MLTOP, *options])) as screen,
    ):
        while rounds.value < 10:  # the first rounds are quicker
            screen.read(0.5)
        hub = psutil.Process(screen.process.pid)

        def state():
            seen = rounds.value
            while rounds.value == seen:
                screen.read(0.01)
            return time.monotonic(), sum(hub.cpu_times()[:2]), rounds.value, sent.value

        before = state()
        screen.read(WATCH_S)
        wall_s, cpu_s, played, sent_bytes = (after - first for first, after in zip(before, state(), strict=True))
        answers = []
        for _ in range(TOURS):
            answers += [screen.answer_s(key, text) for key, text in TOUR]
            screen.answer_s(b"\x1b", b"by UTIL")  # untimed: a terminal's Esc is known only after a silence
        peak_kib = int(Path(f"/proc/{hub.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    print(
        f"| {count:,} | {count * RANKS:,} | {wall_s / played:.1f} s | {100 * cpu_s / wall_s:.0f}% "
        f"| {1000 * cpu_s / played / count:.2f} ms | {peak_kib / 1024:.0f} MiB "
        f"| {sent_bytes / played / count / 1000:.1f} kB "
        f"| {1000 * statistics.median(answers):.0f} ms | {1000 * statistics.quantiles(answers, n=20)[-1]:.0f} ms "
        f"| {1000 * max(answers):.0f} ms |",
        flush=True,
    )


def main():
    print(f"Simulated nodes. CPU and memory are mltop's own, over {WATCH_S} s; keys are {TOURS * len(TOUR)} presses.\n")
    print(
        "| Hosts | GPUs | Interval | Of a core | CPU per host and round | Peak memory | Sent per host and round ",
        end="",
    )
    print("| Keys: median | 95% | Slowest |\n" + "|---" * 10 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for count in map(int, sys.argv[1:] or HOST_COUNTS):
            measure(count, Path(folder))


if __name__ == "__main__":
    measure_recording(int(sys.argv[2])) if sys.argv[1:2] == ["record"] else main()
