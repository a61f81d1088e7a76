"""py-spy's speedscope output. It counts samples, whereas timestamps would credit a stack with the pause to read it."""

import msgspec

from mltop.collectors.stacks.chrometrace import SUMMARY, label_thread
from mltop.model.process import ProcessKey
from mltop.model.readings import Frame, SourceError, Span, StackWindow


class _Frame(msgspec.Struct):
    name: str
    file: str | None = None
    line: int | None = None


class _Shared(msgspec.Struct):
    frames: list[_Frame]


class _Thread(msgspec.Struct):
    samples: list[list[int]]


class _File(msgspec.Struct):
    shared: _Shared
    profiles: list[_Thread]


def parse_recording(
    data: bytes, messages: bytes, process: ProcessKey, start: float, end: float, skip: int
) -> StackWindow | None:
    """Return the window in a recording, or None if it has no samples. Raises SourceError.

    Each sample is a span of the same length, so spans with the same start show the same moment. The first `skip`
    samples are left out, but never more than half.
    """
    file = _decode(data)
    taken = max((len(thread.samples) for thread in file.profiles), default=0)
    if not taken:
        return None
    kept = taken - min(skip, taken // 2)
    step_s = max(end - start, 0.01) / kept
    frames = [Frame(frame.name, frame.file or "", frame.line or 0) for frame in file.shared.frames]
    threads = []
    for number, thread in enumerate(file.profiles, start=1):
        # The format has no times. A thread with fewer samples is taken to have started late, as autograd's do.
        samples = thread.samples[-kept:]
        spans = tuple(
            Span(end + position * step_s, end + (position + 1) * step_s, tuple(frames[index] for index in sample[1:]))
            for position, sample in enumerate(samples, start=-len(samples))
        )
        threads.append(label_thread(frames[samples[0][0]].name, number, process[0], spans))
    summary = SUMMARY.search(messages)
    errors = int(summary[2]) if summary else 0
    return StackWindow(
        process=process, start=end - kept * step_s, end=end, samples=kept, errors=errors, threads=tuple(threads)
    )


def _decode(data: bytes) -> _File:
    try:
        file = msgspec.json.decode(data, type=_File)
        for thread in file.profiles:
            thread.samples = [sample for sample in thread.samples if sample]
            if any(min(sample) < 0 or max(sample) >= len(file.shared.frames) for sample in thread.samples):
                raise ValueError("a stack refers to a frame that is not there")
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise SourceError(
            "failed", f"py-spy's output cannot be read ({error}). Is the temporary folder full?"
        ) from None
    return _File(file.shared, [thread for thread in file.profiles if thread.samples])
