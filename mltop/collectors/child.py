"""Starts one of mltop's modules as a process of its own."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import msgspec

import mltop

_MAIN = Path(__file__).with_name("child_main.py")
# The last makes new NVML libraries list MPS domains in place of GPUs.
_WITHHELD_VARIABLES = ("PYTHONPATH", "PYTHONINSPECT", "PYTHONVERBOSE", "NVML_MPS_DEVICE_ENUMERATION")


def start_child(module: str, connection: socket.socket, stderr: int) -> subprocess.Popen[bytes]:
    """Run the module's `main`, with the socket as its stdin. The kernel kills it when the calling thread ends."""
    return subprocess.Popen(
        [sys.executable, "-S", _MAIN, module, Path(mltop.__file__).parent.parent, *_import_path()],
        stdin=connection.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        env={name: value for name, value in os.environ.items() if name not in _WITHHELD_VARIABLES},
        start_new_session=True,
    )


def _import_path() -> list[str]:
    """Return `sys.path` without the working directory, unless Python or our dependencies are installed there."""
    installed = {Path(os.__file__).parent.resolve(), Path(msgspec.__file__).parent.parent.resolve()}
    try:
        unwanted = {Path.cwd()} - installed
    except OSError:
        unwanted = set()
    return [entry for entry in sys.path if os.path.isabs(entry) and Path(entry).resolve() not in unwanted]
