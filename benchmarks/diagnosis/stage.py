"""Starts a case's job and what surrounds it, and runs mltop on it."""

import contextlib
import itertools
import os
import select
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.diagnosis.case import JOBS, Case, Setting, Weight
from tests import needs, running
from tests.standin.cuda import SimulatedNode

ADDRESSES = ("192.0.2.1", "192.0.2.2")
_START_S, _EXIT_S, _TICK_S = 120, 60, 0.25
_SETTLE_S = 1.2  # the stand-in driver's figures cover the last second
INTERRUPTED = threading.Event()


class CaseError(Exception):
    """The case could not be run, which says nothing about the diagnosis."""


class Stage(running.Programs):
    def __init__(self, case: Case):
        super().__init__()
        self.case, self.node, self.sysfs, self.mltop_env = case, None, None, None
        self.ranks, self.pids, self.hosts = [], [], []

    def set_up(self) -> None:
        case = self.case
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="diagnosis-")))
        env = {"OMP_NUM_THREADS": "1", "TMPDIR": str(self.folder)}
        python = sys.executable
        if case.setting in (Setting.GPM, Setting.NO_GPM):
            node = SimulatedNode(self.folder, case.ranks, gpm=case.setting is Setting.GPM, **case.device)
            self.node, self.sysfs, self.mltop_env = self.enter_context(node), node.sysfs, node.env
            python, env = needs.cuda_python(), env | node.job_env
            env |= {"SIMULATED_BLOCKING_SYNC": "1"} if case.weight is Weight.LIGHT else {}
        if case.before:
            case.before(self)
        job, *arguments = case.command.split()
        port = running.free_port()
        for rank in range(case.ranks):
            command = *self.on_host(rank), python, JOBS / job, *arguments
            self.ranks.append(self.spawn(*command, env=env | self._rank_env(rank, port)))
        for rank in self.ranks:
            self.wait_for_line(rank)
        self.pids = [rank.pid for rank in (self.ranks[:1] if self.hosts else self.ranks)]
        if case.then:
            case.then(self)
        time.sleep(_SETTLE_S if self.node else 0)

    def watch(self, *arguments) -> str:
        """What mltop prints about the job."""
        command = *self.on_host(0), running.MLTOP, *arguments, "--pid", ",".join(map(str, self.pids))
        command += ("--sysfs", self.sysfs) if self.sysfs else ()
        with (self.folder / "mltop.err").open("w+") as errors:
            mltop, began = self.start(*command, env=self.mltop_env, stderr=errors), time.monotonic()
            output = None
            for _ in self._ticks(self.case.duration_s + _EXIT_S, "mltop did not end"):
                if self.case.during:
                    self.case.during(self, time.monotonic() - began)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    output, _ = mltop.communicate(timeout=_TICK_S)
                    break
            if mltop.returncode:
                errors.seek(0)
                raise CaseError(f"mltop exited with {mltop.returncode}: {errors.read()[-300:].strip()}")
        if any(rank.poll() is not None for rank in self.ranks if rank.pid in self.pids):
            raise CaseError("the job ended while it was watched")
        return output.decode()

    def spawn(self, *command, **options):
        return self.start(*command, cwd=self.folder, stderr=subprocess.DEVNULL, **options)

    def wait_for_line(self, program) -> None:
        for _ in self._ticks(_START_S, "a program did not start in time"):
            if select.select([program.stdout], [], [], _TICK_S)[0]:
                break
        if not program.stdout.readline():
            raise CaseError(f"this ended at its start: {' '.join(program.args)}")

    def add_hosts(self) -> None:
        """Two network namespaces and a wire. Each rank gets one, and mltop runs in the first."""
        for _ in ADDRESSES:
            script = "mount -t sysfs none /sys && ip link set lo up && echo && read end"
            self.hosts.append(self.spawn("unshare", "--net", "--mount", "sh", "-c", script))
            self.wait_for_line(self.hosts[-1])
        self._ip(0, f"link add wire type veth peer name wire netns {self.hosts[1].pid}")
        for host, address in enumerate(ADDRESSES):
            self._ip(host, f"address add {address}/24 dev wire")
            self._ip(host, "link set wire up")

    def on_host(self, host: int) -> tuple[str, ...]:
        if not self.hosts:
            return ()
        return "nsenter", "--target", str(self.hosts[host].pid), "--net", "--mount", f"--wd={self.folder}"

    def _ip(self, host: int, arguments: str) -> None:
        subprocess.run([*self.on_host(host), "ip", *arguments.split()], check=True)

    def _rank_env(self, rank: int, port: int) -> dict[str, str]:
        """As torchrun sets it."""
        if (world_size := self.case.ranks * self.case.nodes) == 1:
            return {}
        local_size = 1 if self.hosts else self.case.ranks
        env = {"RANK": rank, "WORLD_SIZE": world_size, "LOCAL_RANK": rank % local_size, "LOCAL_WORLD_SIZE": local_size}
        env |= {"GROUP_RANK": rank // local_size, "GROUP_WORLD_SIZE": world_size // local_size, "MASTER_PORT": port}
        address, interface = (ADDRESSES[0], "wire") if self.hosts else ("127.0.0.1", "lo")
        env |= {"MASTER_ADDR": address, "GLOO_SOCKET_IFNAME": interface}
        return {name: str(value) for name, value in env.items()}

    def _ticks(self, limit_s: float, complaint: str):
        deadline = time.monotonic() + limit_s
        yield from itertools.takewhile(lambda now: now < deadline and not INTERRUPTED.is_set(), iter(time.monotonic, 0))
        raise CaseError(complaint)


def build_stand_ins() -> None:
    """Once, before cases start side by side."""
    with tempfile.TemporaryDirectory() as folder:
        assert os.path.exists(SimulatedNode(Path(folder)).job_env["LD_PRELOAD"])
