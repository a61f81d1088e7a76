"""Starts tests/jobs/hangs.py, and makes it hang."""

import contextlib
import json
import math
import os
import signal
import sys

from tests import needs
from tests.hangs.cases import JOB
from tests.running import JOBS, eventually, free_port
from tests.standin.cuda import SimulatedNode, build

_ROOM = 2000  # bytes for a rank's own variables


class ForkServer:
    """tests/jobs/fork_server.py, for jobs of one backend."""

    def __init__(self, programs, backend):
        env = {"ROOM": "x" * _ROOM, "OMP_NUM_THREADS": "1"}
        python = needs.cuda_python() if backend == "nccl" else sys.executable
        if backend == "nccl":
            env["LD_PRELOAD"] = str(build.runtime(python))
        self._server = programs.ready(python, JOBS / "fork_server.py", env=env)

    def start(self, command, log, environments):
        """Returns the PIDs of the launcher and the ranks."""
        environments = [{name: str(value) for name, value in each.items()} for each in environments]
        request = {"command": list(map(str, command)), "log": str(log), "environments": environments}
        self._server.stdin.write(json.dumps(request).encode() + b"\n")
        self._server.stdin.flush()
        return json.loads(self._server.stdout.readline())


class HangingJob(contextlib.ExitStack):
    """A job that trains until `plant` is called."""

    def __init__(self, server, case, folder, env=None):
        super().__init__()
        self.case, self.folder, self._server, self._env = case, folder, server, env or {}
        self.node = (
            SimulatedNode(folder, case.ranks, matmul=0.004, collective=0.002) if case.backend == "nccl" else None
        )

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            case, log = self.case, self.folder / "log"
            shared = {"WORLD_SIZE": case.ranks, "LOCAL_WORLD_SIZE": case.ranks, "GLOO_SOCKET_IFNAME": "lo"}
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()} | self._env
            if self.node:
                shared["SIMULATED_NODE"] = self.enter_context(self.node).job_env["SIMULATED_NODE"]
            command = JOBS / JOB, case.backend, case.way, case.kind, case.odd_rank, self.folder
            log.touch()
            environments = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(case.ranks)]
            self.launcher, *self.pids = self._server.start(command, log, environments)
            self.callback(os.killpg, self.launcher, signal.SIGKILL)
            eventually(self._trains, 90)
            undo.pop_all()
        return self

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
