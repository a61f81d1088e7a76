"""Checks that a process can safely be signalled for a capture."""

import os
import re
import shlex
import signal
from pathlib import Path

import psutil

from mltop.collectors.job_files import JobFiles
from mltop.collectors.relaunch import own_command, relaunch_line, was_started_by_run
from mltop.model.readings import SourceError
from mltop.model.text import valid

# The hook maps its own file without rights, and makes it readable while the signal is the job's own.
_MARK = re.compile(rb"^\S+ ([-r])--p .*/mltop/hook/sitecustomize\.py(?: \(deleted\))?$", re.MULTILINE)
_FRAMEWORK = re.compile(rb"/libtorch|/jaxlib/|/libtensorflow|_pywrap_tensorflow")


def check_capturable(process: psutil.Process) -> None:
    """Raise SourceError unless the process is this user's, and the hook would receive the signal."""
    if process.uids().effective != os.geteuid():
        user = process.username()
        as_owner = shlex.join(["sudo", "-u", user, *own_command(), "capture", "--pid", str(process.pid)])
        raise SourceError("denied", valid(f"It belongs to {user}, and only a job's owner can ask. Run: {as_owner}"))
    mark = _MARK.search(maps := Path(f"/proc/{process.pid}/maps").read_bytes())
    if process.status() == psutil.STATUS_ZOMBIE:
        raise psutil.NoSuchProcess(process.pid)
    alternative = f"For ops without a restart, run: mltop --pid {process.pid} --native"
    if not mark and was_started_by_run(process):
        cause = "The hook of `mltop run` is not in it: it is not Python, runs with -E, -I or -S, or ignores SIGURG."
    elif not mark:
        cause = f"It was not started through `mltop run`. Start it with `{relaunch_line(process)}`."
    elif mark[1] == b"r":
        cause = "It has taken SIGURG, the signal that starts a capture, for its own use."
    elif not int(JobFiles(process.pid).status["SigCgt"][0], 16) >> (signal.SIGURG - 1) & 1:
        raise SourceError("unavailable", "It is exiting, or a library has reset SIGURG, which starts a capture.")
    elif not _FRAMEWORK.search(maps):  # the signal would end a supervisor's `signal.pause()`, and for nothing
        raise SourceError("unavailable", "It has not loaded PyTorch, JAX or TensorFlow.")
    else:
        return
    raise SourceError("unavailable", f"{cause} {alternative}")
