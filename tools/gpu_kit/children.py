"""Starts the kit's child processes, and ends them with all that they started."""

import contextlib
import ctypes
import importlib.util
import os
import re
import resource
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from tools.gpu_kit.privacy import holds_secret

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# These would make a job look like a rank of whatever started the kit, or send its logs elsewhere.
_LAUNCHER_VARIABLE = re.compile(
    r"(SLURMD?|OMPI|PMIX?|TORCHELASTIC|MASTER|NCCL|TORCH_NCCL)_.*|(\w+_)?(RANK|WORLD_SIZE)|PYTHON(INSPECT|STARTUP)"
)
_CACHE_VARIABLES = ("TMPDIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_END_S = 8

_prctl = ctypes.CDLL(None).prctl


class Children:
    """Every process that starts below this one from now on. They write their temporary files to `scratch`."""

    def __init__(self, scratch: Path) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))  # orphans stay below us, where `end_all` finds them
        # A shell can hand over children of its own, as in `kit > >(tee log)`.
        self._inherited = psutil.Process().children()
        self._scratch = scratch
        self._environment = _environment(scratch)
        self._started: list[subprocess.Popen[bytes]] = []

    def start(
        self, command: Sequence[object], stdout: Path, stderr: Path, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        """Start a program that appends its output to these files. It dies with the kit, and gets no Ctrl-C."""
        with stdout.open("ab") as output, stderr.open("ab") as errors:
            child = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                cwd=self._scratch,
                env={**self._environment, **(env or {})},
                start_new_session=True,
                preexec_fn=_prepare_child,
            )
        self._started.append(child)
        return child

    def end_all(self) -> list[int]:
        """Kill them all. Return the PIDs of those that outlast it, as a process stuck in the driver does."""
        deadline = time.monotonic() + _END_S
        while (alive := self._descendants()) and time.monotonic() < deadline:
            for process in alive:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.05)
            self._started = [child for child in self._started if child.poll() is None]
            for pid in {process.pid for process in alive} - {child.pid for child in self._started}:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)
        return [process.pid for process in alive]

    def _descendants(self) -> list[psutil.Process]:
        found = []
        for child in psutil.Process().children():
            if child not in self._inherited:
                with contextlib.suppress(psutil.Error):
                    found += [child, *child.children(recursive=True)]
        return found


def _prepare_child() -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _environment(scratch: Path) -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if not holds_secret(name, value) and not _LAUNCHER_VARIABLE.fullmatch(name)
    }
    torch = importlib.util.find_spec("torch")
    if torch and torch.cached and os.path.exists(torch.cached):
        kept["PYTHONDONTWRITEBYTECODE"] = "1"
    else:  # installed without bytecode, which every job would otherwise compile again
        kept.pop("PYTHONDONTWRITEBYTECODE", None)
        kept["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")
    return kept | dict.fromkeys(_CACHE_VARIABLES, str(scratch))
