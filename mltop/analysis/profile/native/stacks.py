"""Cuts native stacks down to the frames that symbols.toml knows, and joins autograd's threads to their caller."""

from collections import defaultdict

from msgspec.structs import replace

from mltop.analysis.profile.autograd import Frames, extend_waits
from mltop.analysis.profile.native.symbols import SymbolInfo, interpret, is_native
from mltop.model.readings import Frame, Span, StackWindow, ThreadTrace


def python_frames(stack: Frames) -> Frames:
    return tuple(frame for frame in stack if not is_native(frame))


def native_tail(stack: Frames) -> Frames:
    """Return the native frames inside the innermost Python one."""
    depth = len(stack)
    while depth and is_native(stack[depth - 1]):
        depth -= 1
    return stack[depth:]


def join_threads(window: StackWindow) -> StackWindow:
    """Return the window with each wait in backward extended by the stack of a device's thread that is at work."""
    devices = [thread for thread in window.threads if _serves_device(thread)]
    by_sample: defaultdict[float, list[Span]] = defaultdict(list)
    for span in (span for thread in devices for span in thread.spans):
        if span.stack and not _waits_on_queue(span.stack):
            by_sample[span.start].append(span)
    # Several devices take turns, so that the time counts once.
    running = [busy[number % len(busy)] for number, (_, busy) in enumerate(sorted(by_sample.items()))]

    def joined(thread: ThreadTrace) -> ThreadTrace:
        spans = extend_waits(thread.spans, running, _waits_on_queue)
        return replace(thread, spans=tuple(span._replace(stack=_known_frames(span.stack)) for span in spans))

    return replace(window, threads=tuple(joined(thread) for thread in window.threads if thread not in devices))


def _serves_device(thread: ThreadTrace) -> bool:
    infos = {interpret(frame) for span in thread.spans for frame in span.stack}
    if any(info.device_thread for info in infos):
        return True
    # Unwinding may have stopped inside a kernel in every sample.
    return any(info.kernel for info in infos) and not any(python_frames(span.stack) for span in thread.spans)


def _waits_on_queue(stack: Frames) -> bool:
    return any(interpret(frame).queue for frame in native_tail(stack))


def _known_frames(stack: Frames) -> Frames:
    kept: list[Frame] = []
    for frame in stack:
        info = interpret(frame)._replace(device_thread=False, queue=False)
        if not is_native(frame):
            kept.append(frame)
        elif info != SymbolInfo() and not (kept and interpret(kept[-1]) == info):
            # Addresses would make every sample a stack of its own.
            kept.append(Frame("(no symbol)" if frame.name.startswith("0x") else frame.name, frame.file, 0))
    return tuple(kept)
