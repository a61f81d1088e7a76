"""A native recording's stacks, cut down to the frames that mean something, with autograd's threads joined in."""

from collections import defaultdict

from msgspec.structs import replace

from mltop.analysis.profile.native.symbols import Meaning, interpret, is_native
from mltop.model.readings import Frame, StackWindow, ThreadTrace

Frames = tuple[Frame, ...]


def python_frames(stack: Frames) -> Frames:
    return tuple(frame for frame in stack if not is_native(frame))


def native_tail(stack: Frames) -> Frames:
    """The frames inside the innermost Python one."""
    depth = len(stack)
    while depth and is_native(stack[depth - 1]):
        depth -= 1
    return stack[depth:]


def join_threads(window: StackWindow) -> StackWindow:
    """While a thread waits in backward, its stack continues with that of a device's thread that is at work."""
    devices = [thread for thread in window.threads if _serves_device(thread)]
    at_work: defaultdict[float, list[Frames]] = defaultdict(list)
    for thread in devices:
        for span in thread.spans:
            if span.stack and not _waits_on_queue(span.stack):
                at_work[span.start].append(span.stack)

    def joined(thread: ThreadTrace) -> ThreadTrace:
        spans = []
        for number, span in enumerate(thread.spans):
            stack = span.stack
            if (busy := at_work.get(span.start)) and _waits_on_queue(stack):
                stack += busy[number % len(busy)]  # several devices take turns, so that the time counts once
            spans.append(span._replace(stack=_essentials(stack)))
        return replace(thread, spans=tuple(spans))

    return replace(window, threads=tuple(joined(thread) for thread in window.threads if thread not in devices))


def _serves_device(thread: ThreadTrace) -> bool:
    meanings = {interpret(frame) for span in thread.spans for frame in span.stack}
    if any(meaning.device_thread for meaning in meanings):
        return True
    # Unwinding may have stopped inside a kernel in every sample.
    return any(meaning.kernel for meaning in meanings) and not any(python_frames(span.stack) for span in thread.spans)


def _waits_on_queue(stack: Frames) -> bool:
    return any(interpret(frame).queue for frame in native_tail(stack))


def _essentials(stack: Frames) -> Frames:
    kept: list[Frame] = []
    for frame in stack:
        meaning = interpret(frame)._replace(device_thread=False, queue=False)
        if not is_native(frame):
            kept.append(frame)
        elif meaning != Meaning() and not (kept and interpret(kept[-1]) == meaning):
            # Addresses would make every sample a stack of its own.
            kept.append(Frame("(no symbol)" if frame.name.startswith("0x") else frame.name, frame.file, 0))
    return tuple(kept)
