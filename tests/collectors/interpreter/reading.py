"""What the reader's tests share: the interpreters that they read, and a way to open one."""

import contextlib
import sys

from mltop.analysis.profile.origins import Origins
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.collectors.interpreter.interpreter import Interpreter
from mltop.collectors.interpreter.layout import layouts
from mltop.collectors.interpreter.paths import PathSearch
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


@contextlib.contextmanager
def searching(pid, *rule_files):
    """Yields a function that applies the state rules to the process, as the watcher does once a second."""
    ruleset = load_ruleset(rule_files)
    is_library = Origins(ruleset).is_library
    with opened(pid) as interpreter:
        search = PathSearch(interpreter, ruleset.state_rules, lambda file: not is_library(file))
        yield lambda: search.look([thread.frames for thread in interpreter.frames.threads()])
