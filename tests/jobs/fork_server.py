"""Imports PyTorch once, and starts jobs by forking, which saves seconds for each rank.

Each line of input is JSON: a `command` (a script and its arguments), a `log` file, and the `environments` of its ranks.
The answer is a line with the PID of a launcher, and then those of the ranks. A line with only that PID ends the job.
"""

import ctypes
import importlib
import json
import os
import runpy
import signal
import sys

PR_SET_PDEATHSIG = 1
MODULES = "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining", "torch.distributed.tensor.parallel"


def set_environment(variables):
    """Also in /proc/PID/environ, where mltop reads them. They overwrite the value of $ROOM there."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    block = "".join(f"\0{name}={value}" for name, value in variables.items()).encode()
    assert len(block) <= len(os.environ["ROOM"])
    ctypes.memmove(getenv(b"ROOM"), block.ljust(len(os.environ["ROOM"]), b"\0"), len(os.environ["ROOM"]))
    os.environ.update(variables)


def end_with_parent():
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def launch(request):
    """Returns only in the ranks."""
    end_with_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pids = [os.getpid()]
    for variables in request["environments"]:
        if not (pid := os.fork()):
            end_with_parent()
            log = os.open(request["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            os.dup2(log, 1), os.dup2(log, 2)
            return set_environment(variables)
        pids.append(pid)
    print(json.dumps(pids), flush=True)
    # A fork that is still the same program as its parent would count as a loader's worker.
    return os.execvp("sleep", ["sleep", "infinity"])


for module in MODULES:
    importlib.import_module(module)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print(flush=True)
for request in map(json.loads, sys.stdin):
    if isinstance(request, int):
        os.kill(request, signal.SIGKILL)
    elif not os.fork():
        launch(request)
        sys.argv = request["command"]
        runpy.run_path(sys.argv[0], run_name="__main__")
        break
