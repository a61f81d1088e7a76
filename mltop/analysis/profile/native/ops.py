"""Refines what a stack's Python frames say with what its native frames do."""

from collections.abc import Collection

from mltop.analysis.profile.attribution import Attribution
from mltop.analysis.profile.autograd import Frames
from mltop.analysis.profile.native.stacks import native_tail
from mltop.analysis.profile.native.symbols import Wait, interpret, load_symbols

# A wait inside these phases keeps their phase. A collective may wait for the device, and is still a collective.
_OUTRANKS_WAITS = ("compile", "checkpoint", "evaluation", "communication")
# Its time belongs to the other ops of backward, so the name must not pass for an op of its own.
_UNRESOLVED = "(op not resolved)"


def refine(found: Attribution, stack: Frames, line: str, model_calls: Collection[str]) -> Attribution:
    """Return `found`, the attribution of the Python frames, corrected by the native ones.

    `line` is the innermost Python frame's text. `model_calls` are the ops that Python frames show in the whole capture.
    """
    tail = native_tail(stack)
    node = next(filter(None, (interpret(frame).node for frame in reversed(stack))), None)
    found = found._replace(module=node or found.module)
    op_depth = max((depth for depth, frame in enumerate(tail) if interpret(frame).op), default=-1)
    op = interpret(tail[op_depth]).op if op_depth >= 0 else None
    if waiting := _find_wait(tail[op_depth + 1 :]):
        wait, symbol = waiting
        op = wait.op or op or (found.op if found.phase == wait.phase else symbol)
        if found.phase not in (*_OUTRANKS_WAITS, wait.phase) and (found.phase, wait.phase) != (
            "logging",
            "communication",
        ):
            found = found._replace(phase=wait.phase, rule=None)
    if op is None:
        # A rule's op may be that of an outer frame, as backward's is during recomputation.
        call = f"{found.op} {line}" if found.source == "rule" else found.op
        op = _name_kernel(tail, found.phase, call, model_calls)
    if op is None and any(interpret(frame).node for frame in tail):
        op = node
    if op is None and tail and (found.phase, found.source) == ("backward", "rule"):
        return found._replace(op=_UNRESOLVED, source="frame", rule=None)
    return found._replace(op=op, source="native") if op else found


def _find_wait(frames: Frames) -> tuple[Wait, str] | None:
    symbols = {interpret(frame).wait: frame.name for frame in reversed(frames)}
    return next(((wait, symbols[wait]) for wait in load_symbols().waits if wait in symbols), None)


def _name_kernel(tail: Frames, phase: str, call: str, model_calls: Collection[str]) -> str | None:
    # Outermost first: cuDNN calls cuBLAS, and both call the driver.
    kernels = filter(None, (interpret(frame).kernel for frame in tail))
    return next(filter(None, (kernel.name_op(phase, call, model_calls) for kernel in kernels)), None)
