"""Builds the command line that would restart a process's job through `mltop run`."""

import contextlib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from itertools import accumulate, takewhile

import psutil

from mltop import hook
from mltop.model.secrets.commands import mask_command
from mltop.model.text import valid

_MAX_LENGTH = 400
# A batch script, an interactive shell and a login have steps with names.
_TASKS_PARENT = re.compile(r"slurmstepd: \[\d+(\+\d+)?\.\d+")
_PYTHON = re.compile(r"python[\d.]*t?")


def own_command() -> list[str]:
    """Return the command that starts this installation of mltop."""
    script = os.path.abspath(sys.argv[0])
    return [script] if os.path.basename(script) == "mltop" else [sys.executable, "-m", "mltop"]


def relaunch_line(process: psutil.Process) -> str:
    """Return the `mltop run` line for a process's job, with COMMAND for a command that cannot be known."""
    before, command = [], "COMMAND"
    with contextlib.suppress(psutil.Error):
        launcher = _launcher_of(process)
        parent = launcher.parent()
        if parent and _TASKS_PARENT.match(" ".join(parent.cmdline())):
            before = ["srun"]
        # `mltop doctor` tries a child of its own, and a process may have overwritten its arguments with a title.
        words = launcher.cmdline()
        if psutil.Process() not in process.parents() and len(words) > 1 and _is_program(words[0], launcher):
            command = _quoted(mask_command(_as_typed(words)))
    return valid(f"{shlex.join([*before, *_as_typed(own_command())])} run -- {command}")


def was_started_by_run(process: psutil.Process) -> bool:
    try:
        folders = process.environ().get("PYTHONPATH", "").split(":")
    except psutil.Error:
        return False
    return any(folder.endswith(f"/{hook.__name__.replace('.', '/')}") for folder in folders)


def _launcher_of(process: psutil.Process) -> psutil.Process:
    """Return the topmost ancestor in the same interpreter: torchrun, accelerate, deepspeed or a spawning script."""
    with contextlib.suppress(psutil.AccessDenied):
        while (parent := process.parent()) and parent.exe() == process.exe() and parent.uids() == process.uids():
            process = parent
    return process


def _is_program(word: str, process: psutil.Process) -> bool:
    name = os.path.basename(word)
    return bool(_PYTHON.fullmatch(name)) or name == os.path.basename(process.exe())


def _as_typed(words: Sequence[str]) -> list[str]:
    """Return a command as typed. The kernel adds a script's interpreter, and srun makes the path absolute."""
    folder = os.path.dirname(words[0])
    if folder and len(words) > 1 and os.path.dirname(words[1]) == folder:
        words = words[1:]
    name = os.path.basename(words[0])
    return [name if shutil.which(name) == words[0] else words[0], *words[1:]]


def _quoted(words: Sequence[str]) -> str:
    """Return a command quoted for the shell, cut where it gets long or has an unprintable character."""
    quoted = [shlex.quote(word) for word in takewhile(str.isprintable, words)]
    count = sum(length <= _MAX_LENGTH for length in accumulate(len(word) + 1 for word in quoted))
    return " ".join(quoted if count == len(words) else [*quoted[:count], "..."])
