"""Tells pipeline stages by their stacks, where no flight recorder shows them. Gloo's records no send or receive."""

from collections import Counter
from collections.abc import Sequence

from mltop.model.profile import Profile

_POINT_TO_POINT = ("send", "recv", "isend", "irecv", "batch_isend_irecv", "pipeline")
_PIPELINE_FILES = ("distributed/pipelining/", "deepspeed/runtime/pipe/", "p2p_communication.py")
_APART_SHARE = 0.8


def are_pipeline_stages(profiles: Sequence[Profile]) -> bool:
    """Return whether these ranks do different work, and so wait unequally by design."""
    if any(op.phase == "communication" and op.name.startswith(_POINT_TO_POINT) for each in profiles for op in each.ops):
        return True
    if any(name in frame.file for each in profiles for frame in each.frames for name in _PIPELINE_FILES):
        return True
    return len(profiles) > 1 and _run_different_code(profiles[0], profiles[-1])


def _run_different_code(first: Profile, second: Profile) -> bool:
    def functions(profile: Profile) -> Counter[tuple[str, str]]:
        found: Counter[tuple[str, str]] = Counter()
        for stack in profile.stacks:
            own = [frame for index in stack.frames if not (frame := profile.frames[index]).library]
            if own and stack.phase != "other":
                found[own[-1].file, own[-1].name] += round(100 * stack.pct)
        return found

    def mostly_apart(mine: Counter[tuple[str, str]], other: Profile) -> bool:
        seen = {(frame.file, frame.name) for frame in other.frames}
        return sum(time for function, time in mine.items() if function not in seen) > _APART_SHARE * mine.total()

    return mostly_apart(functions(first), second) and mostly_apart(functions(second), first)
