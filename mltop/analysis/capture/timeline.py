"""A trace's spans as columns of numbers, with each call's parent and each kernel's origin."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from operator import add
from typing import Generic, NamedTuple, TypeVar

from mltop.analysis.capture.flops import Work, count_work, is_countable
from mltop.hook.mltop_capture.protocol import EDGE
from mltop.model.spans import DeviceSpan, HostSpan, Span, TraceError

MAX_SPANS, MAX_NAMES = 10_000_000, 200_000
NONE = -1
_NCCL = re.compile(r"(void |_Z\d+)?(nccl|rccl|msccl)", re.IGNORECASE)
_LAUNCH = re.compile(r"Launch(?!HostFunc)")
# The profiler's own table leaves these out too.
_HIDDEN = ("profiler::_record_function_", "aten::is_leaf", "aten::output_nr", "aten::_version")

T = TypeVar("T")


class Name(NamedTuple):
    kind: str
    text: str


class _Interner(Generic[T]):
    def __init__(self) -> None:
        self.values: list[T] = []
        self._numbers: dict[T, int] = {}

    def number(self, value: T) -> int:
        if (number := self._numbers.setdefault(value, len(self.values))) == len(self.values):
            if number == MAX_NAMES:
                raise TraceError(f"has more than {MAX_NAMES:,} different names, shapes or threads.")
            self.values.append(value)
        return number


class HostCalls:
    """The calls on the host, as columns. `order` lists them so that each comes after its parent."""

    def __init__(self) -> None:
        self.name, self.thread, self.work, self.order, self.parent = (array("i") for _ in range(5))
        self.start, self.length, self.link = (array("q") for _ in range(3))
        self.inside = array("q")  # the part of `length` that lies within its parent


class KernelRuns:
    """The kernels and copies on devices, as columns.

    `launch` is the runtime call, `call` the op that made it, and `op` the name that it is listed under.
    """

    def __init__(self) -> None:
        self.name, self.op, self.call, self.launch = (array("i") for _ in range(4))
        self.device, self.start, self.length, self.launch_id, self.op_id = (array("q") for _ in range(5))


class Timeline:
    """A trace's calls and kernels, linked to one another.

    `profiled_ns` is how long the profiler was on, and `start_ns` to `end_ns` the job's own part of that.
    `queued` are the last launches, whose kernels had not ended when the profiler did. It drops those.
    """

    def __init__(self, spans: Iterable[Span]) -> None:
        self._names: _Interner[Name] = _Interner()
        self._works: _Interner[Work] = _Interner()
        self._threads: _Interner[object] = _Interner()
        self.names, self.works = self._names.values, self._works.values
        self.calls, self.runs = HostCalls(), KernelRuns()
        self.lacks_shapes = False
        first, last = 2**63, -(2**63)
        edges = []
        for number, span in enumerate(spans):
            if number == MAX_SPANS:
                raise TraceError(f"has more than {MAX_SPANS:,} events. Profile fewer steps.")
            if (start := span.start_ns) < first:
                first = start
            if (end := start + span.length_ns) > last:
                last = end
            if isinstance(span, HostSpan) and span.name == EDGE:
                edges.append(start)
            elif isinstance(span, HostSpan):
                self._add_call(span)
            elif isinstance(span, DeviceSpan):
                self._add_run(span)
        self.profiled_ns = max(last - first, 0)
        self._nest()
        self._find_origins()
        self.start_ns, self.end_ns = (min(edges), max(edges)) if len(edges) > 1 else self._span_of_work()
        self.queued = list(self._find_queued())
        self.runs_by_device: dict[int, array[int]] = defaultdict(lambda: array("i"))  # each by start
        for run in sorted(range(len(self.runs.name)), key=self.runs.start.__getitem__):
            self.runs_by_device[self.runs.device[run]].append(run)

    def _add_call(self, span: HostSpan) -> None:
        if span.name.startswith(_HIDDEN):
            return
        calls, work = self.calls, None
        if is_countable(span.name):
            work = span.inputs and count_work(span.name, span.inputs)
            self.lacks_shapes |= not span.inputs
        calls.name.append(self._names.number(_call_name(span.kind, span.name)))
        calls.thread.append(self._threads.number(span.thread))
        calls.work.append(self._works.number(work) if work else NONE)
        calls.start.append(span.start_ns)
        calls.length.append(span.length_ns)
        calls.link.append(span.link)

    def _add_run(self, span: DeviceSpan) -> None:
        runs = self.runs
        runs.name.append(self._names.number(_run_name(span.is_copy, span.name)))
        runs.op.append(self._names.number(Name("op", span.op)) if span.op else NONE)
        runs.device.append(span.device)
        runs.start.append(span.start_ns)
        runs.length.append(span.length_ns)
        runs.launch_id.append(span.launch_id)
        runs.op_id.append(span.op_id)

    def _nest(self) -> None:
        calls = self.calls
        is_runtime = [name.kind == "runtime" for name in self.names]

        def sort_key(call: int) -> int:
            """Sort by thread, by start, and the outer call first. One number takes a third of a tuple's memory."""
            moment = (calls.thread[call] << 64) + calls.start[call]
            return (moment << 64) - 2 * calls.length[call] + is_runtime[calls.name[call]]

        calls.order = array("i", sorted(range(len(calls.name)), key=sort_key))
        calls.parent, calls.inside = array("i", [NONE]) * len(calls.name), calls.length[:]
        outer = NONE
        for call in calls.order:
            start, thread = calls.start[call], calls.thread[call]
            # Ops and runtime calls are timed by different clocks, so an op may seem to begin within one.
            while outer != NONE and (
                calls.thread[outer] != thread
                or calls.start[outer] + calls.inside[outer] <= start
                or is_runtime[calls.name[outer]] > is_runtime[calls.name[call]]
            ):
                outer = calls.parent[outer]
            if outer != NONE:
                calls.parent[call] = outer
                calls.inside[call] = min(calls.length[call], calls.start[outer] + calls.inside[outer] - start)
            outer = call

    def _find_origins(self) -> None:
        calls, runs, names = self.calls, self.runs, self.names
        launches: dict[int, int] = {}
        ops: dict[int, int] = {}
        for call, link in enumerate(calls.link if runs.name else ()):
            if link:
                (launches if names[calls.name[call]].kind == "runtime" else ops)[link] = call
        callers, ops_above = self._nearest("op", "annotation"), self._nearest("op")
        for run, (launch_id, op_id) in enumerate(zip(runs.launch_id, runs.op_id, strict=True)):
            call = launch = launches.get(launch_id, NONE)
            # Some releases repeat the launch's id in place of the op's.
            linked = NONE if op_id == launch_id else ops.get(op_id, NONE)
            if launch == NONE:
                call = linked
            # A graph's kernels belong to ops that ran when it was recorded.
            elif "GraphLaunch" not in names[calls.name[launch]].text:
                # The id passes over annotations, such as `nccl:all_reduce`, but it does not depend on clocks.
                if linked not in (NONE, ops_above[launch]):
                    call = linked
                elif callers[launch] != NONE:
                    call = callers[launch]
            runs.launch.append(launch)
            runs.call.append(call)
            if runs.op[run] == NONE and call != NONE:
                runs.op[run] = calls.name[call]

    def _nearest(self, *kinds: str) -> "array[int]":
        """Return for each call the nearest call of those kinds: itself or an ancestor."""
        calls, is_wanted = self.calls, [name.kind in kinds for name in self.names]
        nearest = calls.parent[:]
        for call in calls.order if self.runs.name else ():
            if is_wanted[calls.name[call]]:
                nearest[call] = call
            elif nearest[call] != NONE:
                nearest[call] = nearest[nearest[call]]
        return nearest

    def _span_of_work(self) -> tuple[int, int]:
        """Return the start of the first op or launch, and the end of the last one or of the last kernel.

        Before and after that, a profiler takes up to seconds to start and stop, while threads such as NCCL's watchdog
        go on polling the driver.
        """
        calls, runs = self.calls, self.runs
        is_work = [name.kind != "runtime" or is_launch(*name) for name in self.names]
        work = array("i", (call for call, name in enumerate(calls.name) if is_work[name]))
        work.extend(launch for launch in runs.launch if launch != NONE)  # those of copies
        start = min((calls.start[call] for call in work), default=min(runs.start, default=0))
        ends = chain((calls.start[call] + calls.length[call] for call in work), map(add, runs.start, runs.length))
        return start, max(ends, default=start)

    def _find_queued(self) -> Iterator[int]:
        calls, runs = self.calls, self.runs
        computed = (
            calls.start[launch] + calls.length[launch]
            for launch, name in zip(runs.launch, runs.name, strict=True)
            if launch != NONE and self.names[name].kind == "compute"
        )
        if (last := max(computed, default=None)) is None:
            return
        finished = {launch for launch in runs.launch if launch != NONE and calls.start[launch] >= last}
        for call, start in enumerate(calls.start):
            if start >= last and call not in finished and is_launch(*self.names[calls.name[call]]):
                yield call


def is_launch(kind: str, name: str) -> bool:
    return kind == "runtime" and bool(_LAUNCH.search(name))


@lru_cache(maxsize=4096)
def _call_name(kind: str, text: str) -> Name:
    return Name(kind, "ProfilerStep*" if text.startswith("ProfilerStep#") else text)


@lru_cache(maxsize=4096)
def _run_name(is_copy: bool, text: str) -> Name:
    """Classify a kernel as copy, NCCL or compute. ROCm does some copies and fills with kernels of its own."""
    if is_copy or text.startswith("__amd_rocclr_"):
        return Name("copy", text)
    return Name("nccl" if _NCCL.match(text) else "compute", text)
