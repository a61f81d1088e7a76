"""What the reader's tests share: the interpreters that they read, and a way to open one."""

import contextlib
import sys

from mltop.collectors.interpreter.interpreter import Interpreter
from mltop.collectors.interpreter.layout import layouts
from tests import needs

VERSIONS = list(layouts())
# In CI the versions are conda-forge's static builds, Debian's is stripped and at a fixed address, and ours is shared.
PYTHONS = [*VERSIONS, "system", "own"]


def python(name):
    return (
        sys.executable
        if name == "own"
        else needs.program("/usr/bin/python3")
        if name == "system"
        else needs.python(name)
    )


@contextlib.contextmanager
def opened(pid):
    interpreter = Interpreter(pid)
    with contextlib.closing(interpreter.memory):
        interpreter.memory.allow(10**9)
        yield interpreter
