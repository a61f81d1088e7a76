"""What the recorder leaves to the job's Python objects. Both functions may raise `Unreadable`."""

import math

from mltop.collectors.interpreter.default_group import find_c10d
from mltop.collectors.interpreter.interpreter import Interpreter
from mltop.model.rank_ranges import MOST_RANKS
from mltop.model.readings import Frame

_READS_PER_FRAME, _READS_FOR_GROUPS = 2000, 100_000


def read_frame(python: Interpreter, code: int, offset: int) -> Frame:
    """Return the frame for the address of a code object and an offset in its bytecode."""
    python.memory.allow(_READS_PER_FRAME)
    return python.frames.codes.get(code, math.inf).frame_at(offset)  # never on trust


def read_group_ranks(python: Interpreter) -> dict[str, tuple[int, ...]]:
    """Return each group's global ranks by its name, as `torch.distributed` keeps them."""
    python.memory.allow(_READS_FOR_GROUPS)
    objects = python.objects
    module = find_c10d(objects, (frame for thread in python.frames.threads() for frame in thread.frames))
    names, members = (module and objects.member(module, name) for name in ("_pg_names", "_pg_group_ranks"))
    if not (names and members):
        return {}
    by_group, found = objects.items(members), {}
    for group, name in objects.items(names).items():
        ranks = [objects.number(each) for each in objects.items(by_group[group])] if group in by_group else []
        if len(valid := tuple(each for each in ranks if type(each) is int and 0 <= each < MOST_RANKS)) == len(ranks):
            found[objects.name(name)] = valid
    return found
