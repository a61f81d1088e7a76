"""py-spy's chrometrace output, the only format of its own with timestamps."""

import re
from collections import defaultdict

import msgspec

from mltop.model.process import ProcessKey
from mltop.model.readings import Frame, Span, StackWindow, ThreadTrace

SUMMARY = re.compile(rb"Samples: (\d+) Errors: (\d+)")
_THREAD = re.compile(r"thread \((\w+)\)(?:: (.*))?", re.DOTALL)


class _SourceLocation(msgspec.Struct, gc=False):
    filename: str
    line: int | None = None


class _Event(msgspec.Struct, gc=False):
    name: str
    ph: str
    tid: int
    ts: int
    args: _SourceLocation


_DECODER = msgspec.json.Decoder(list[_Event])


def parse_window(output: bytes, process: ProcessKey, started_at: float) -> StackWindow | None:
    """Return the window in py-spy's output, or None if it has no trace. Timestamps count from `started_at`."""
    trace = next((line for line in output.split(b"\n") if line.startswith(b"[")), None)
    summaries = list(SUMMARY.finditer(output[-400:]))
    if trace is None or not summaries:
        return None
    summary = summaries[-1]  # a name in the trace can look like one
    events: defaultdict[int, list[_Event]] = defaultdict(list)
    for event in _DECODER.decode(trace):
        if event.ph in ("B", "E"):
            events[event.tid].append(event)
    threads = [_parse_thread(tid, thread_events, process[0], started_at) for tid, thread_events in events.items()]
    threads = [thread for thread in threads if thread.spans]
    start = min((thread.spans[0].start for thread in threads), default=started_at)
    end = max((thread.spans[-1].end for thread in threads), default=started_at)
    samples = 0
    if threads:
        # py-spy counts a sample per thread. Threads that ended early make the mean too high, hence the floor.
        mean_threads = sum(thread.spans[-1].end - thread.spans[0].start for thread in threads) / (end - start)
        samples = max(round(int(summary[1]) / mean_threads), *(len(thread.spans) for thread in threads))
    return StackWindow(
        process=process, start=start, end=end, samples=samples, errors=int(summary[2]), threads=tuple(threads)
    )


def _parse_thread(tid: int, events: list[_Event], pid: int, started_at: float) -> ThreadTrace:
    spans: list[Span] = []
    stack: list[Frame] = []
    shared: dict[Frame, Frame] = {}
    since = events[0].ts
    for event in events:
        if event.ts > since and stack:
            # The outermost frame is py-spy's label for the thread.
            spans.append(Span(started_at + since / 1e6, started_at + event.ts / 1e6, tuple(stack[1:])))
        since = event.ts
        if event.ph == "B":
            frame = Frame(event.name, event.args.filename, event.args.line or 0)
            stack.append(shared.setdefault(frame, frame))
        elif stack:
            stack.pop()
    return label_thread(events[0].name, tid, pid, tuple(spans))


def label_thread(label: str, tid: int, pid: int, spans: tuple[Span, ...]) -> ThreadTrace:
    match = _THREAD.fullmatch(label)
    os_id, name = match.groups() if match else (str(tid), None)
    main = name == "MainThread" or os_id == str(pid)
    return ThreadTrace(
        id=0 if main else tid,  # the main thread's own id changes with an exec
        name=name or ("MainThread" if main else f"thread {os_id}"),
        main=main,
        spans=spans,
    )
