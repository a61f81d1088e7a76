"""Starts tests/jobs/hangs.py on one host or two, and makes it hang."""

import contextlib
import json
import math
import shlex
import sys
import threading

from tests import needs
from tests.cluster.machines import Machines
from tests.hangs.cases import JOB
from tests.running import JOBS, Programs, eventually, free_port
from tests.standin.cuda import SimulatedNode, build

_ROOM = 2000  # bytes for a rank's own variables
_PIDS_PER_HOST = 10_000


class ForkServer:
    """tests/jobs/fork_server.py, for jobs of one backend."""

    def __init__(self, programs, backend, prefix=()):
        python = needs.cuda_python() if backend == "nccl" else sys.executable
        preload = [f"LD_PRELOAD={build.runtime(python)}"] if backend == "nccl" else []
        variables = f"ROOM={'x' * _ROOM}", "OMP_NUM_THREADS=1", *preload
        self._server = programs.start(*prefix, "env", *variables, python, JOBS / "fork_server.py")
        self._lock, self._ready = threading.Lock(), False

    def start(self, command, log, environments):
        """Returns the PIDs of the launcher and the ranks, as their host sees them."""
        environments = [{name: str(value) for name, value in each.items()} for each in environments]
        with self._lock:
            self._ready = self._ready or self._server.stdout.readline()
            self.send({"command": list(map(str, command)), "log": str(log), "environments": environments})
            return json.loads(self._server.stdout.readline())

    def send(self, request):
        self._server.stdin.write(json.dumps(request).encode() + b"\n")
        self._server.stdin.flush()


class Hosts(contextlib.ExitStack):
    """This machine, or two machines in namespaces, with a fork server on each."""

    def __init__(self, backend, count=1):
        super().__init__()
        self._backend, self.count, self.machines = backend, count, []

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.machines = self.enter_context(Machines(self.count)).all if self.count > 1 else []
            for number, machine in enumerate(self.machines, 1):  # they share one stand-in driver, which lists PIDs
                machine.run("sh", "-c", f"echo {number * _PIDS_PER_HOST} > /proc/sys/kernel/ns_last_pid", user="root")
            programs = self.enter_context(Programs())
            prefixes = [each.prefix("root") for each in self.machines] or [()]
            self.servers = [ForkServer(programs, self._backend, prefix) for prefix in prefixes]
            undo.pop_all()
        return self


class HangingJob(contextlib.ExitStack):
    """A job that trains until `plant` is called. mltop watches it with the options in `target`, and with `env`."""

    def __init__(self, hosts, case, folder, variables=None):
        super().__init__()
        self.case, self.folder, self._hosts, self._variables = case, folder, hosts, variables or {}
        self.node = SimulatedNode(folder, case.ranks, matmul=0.01, collective=0.002) if case.backend == "nccl" else None
        self.env, self.pids = self.node.env if self.node else {}, []

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            if self.node:
                self._variables = self._variables | {
                    "SIMULATED_NODE": self.enter_context(self.node).job_env["SIMULATED_NODE"]
                }
            launchers = self._launch()
            self.target = self._across_hosts() if self._hosts.machines else ["--pid", *launchers]
            self.target += ["--sysfs", self.node.sysfs] if self.node else []
            eventually(self._trains, 120)
            undo.pop_all()
        return self

    def _launch(self):
        case, machines, launchers = self.case, self._hosts.machines, []
        per_host = case.ranks // self._hosts.count
        shared = {"WORLD_SIZE": case.ranks, "LOCAL_WORLD_SIZE": per_host, "MASTER_PORT": free_port()} | self._variables
        shared["MASTER_ADDR"], shared["GLOO_SOCKET_IFNAME"] = (
            (machines[0].address, "eth0") if machines else ("127.0.0.1", "lo")
        )
        command = JOBS / JOB, case.backend, case.way, case.kind, case.odd_rank, self.folder
        (self.folder / "log").touch()
        for number, server in enumerate(self._hosts.servers):
            ranks = range(number * per_host, (number + 1) * per_host)
            gpus = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, ranks))} if machines and self.node else {}
            environments = [shared | gpus | {"RANK": rank, "LOCAL_RANK": rank % per_host} for rank in ranks]
            launcher, *pids = server.start(command, self.folder / "log", environments)
            self.callback(server.send, launcher)
            launchers.append(launcher)
            self.pids += pids
        return launchers

    def _across_hosts(self):
        variables = [f"{name}={value}" for name, value in self.env.items()]
        for machine in self._hosts.machines:
            (self.folder / machine.name).write_text(f'exec {shlex.join([*machine.prefix("root"), *variables])} "$@"')
        return ["--hosts", ",".join(each.name for each in self._hosts.machines), "--via", f"sh {self.folder}/{{host}}"]

    def _trains(self):
        text = (self.folder / "log").read_text()
        assert "Traceback" not in text, text
        return text.splitlines().count("") >= self.case.ranks

    def plant(self):
        """Returns the number of the odd rank's next collective in each group, if the fault is the rank's own."""
        if self.case.kind == "dead-link":
            self.node.set_remote_step(math.inf)
        elif self.case.kind == "stopped-gpu":
            self.node.set_times(self.case.odd_rank, matmul=math.inf)
            self.node.loads["matmul"] = self.node.loads["waiting"]  # a kernel that hangs does no work
        elif self.case.kind not in ("healthy", "uneven-stages"):
            (self.folder / "fault").touch()
            eventually((self.folder / "planted.json").exists)
            return json.loads((self.folder / "planted.json").read_text())["numbers"]
        return {}

    def dump(self):
        """Returns the files that the ranks write, as they would at a timeout."""
        (self.folder / "dump").touch()
        paths = [self.folder / f"comm_lib_trace_rank_{rank}" for rank in range(self.case.ranks)]
        eventually(lambda: all(path.exists() for path in paths), 10)
        return paths
