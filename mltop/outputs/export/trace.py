"""Snapshots as a trace in Chrome's format, which Perfetto opens."""

import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator
from datetime import timedelta
from typing import Any

from mltop import __version__
from mltop.diagnosis.gathering import gather_findings
from mltop.model.codec import encode
from mltop.model.finding import Finding
from mltop.model.profile import Profile, StackFrame, TimedStack
from mltop.model.rounds import interval_of, time_of, unseen_of
from mltop.model.snapshot import Round, Snapshot
from mltop.outputs.export.tracks import WHOLE, Group, Span, Track, Tracks, Window, frame_name, host_name, label
from mltop.recording.account.finding_versions import FindingVersions
from mltop.recording.account.gaps import gap_of
from mltop.recording.account.hosts import HOST_FIGURES

Write = Callable[[bytes], object]

_GPU_COUNTERS = (
    "util_pct",
    "sm_active_pct",
    "tensor_active_pct",
    "dram_active_pct",
    "memory_used_bytes",
    "power_w",
    "pcie_rx_bytes_per_s",
    "pcie_tx_bytes_per_s",
    "nvlink_rx_bytes_per_s",
    "nvlink_tx_bytes_per_s",
)
_LINK_COUNTERS = ("rx_bytes_per_s", "tx_bytes_per_s")
_HOST_PID = 5_000_000  # Linux's ids end at 2**22, so this one and those after it are free
_MOST_FRAMES = 200  # Perfetto limits the depth
_KINDS = (b"phase", b"op", *[b"frame"] * _MOST_FRAMES)
_MOST_FINDINGS = 200


def write_chrome(rounds: Iterable[Round], write: Write, window: Window = WHOLE) -> list[str]:
    """A track for each thread, with phases, ops and frames nested in that order. Returns notes for the user."""
    about = {"exporter": f"mltop {__version__}", "spans": "Host time from stack samples, not GPU kernel time."}
    write(b'{"displayTimeUnit":"ms","otherData":%b,"traceEvents":[\n' % encode(about))
    tracks, ids = Tracks(window), _Ids()
    findings, hosts = _Findings(write, tracks, ids), _Hosts(write, tracks, ids)
    nests: dict[Track, _Nest] = {}
    for snapshots in rounds:
        present = set()
        for snapshot in tracks.advance(snapshots):
            if tracks.covers(snapshot.time):
                write(b"".join(_counters(snapshot, hosts.pid_of(snapshot), tracks.interval_us[0])))
            for group, process in tracks.sampled(snapshot):
                present.add(group)
                if process.profile and process.profile.timeline:
                    levels = _levels_in(process.profile)
                    for span in tracks.spans(group, process.profile.timeline):
                        if span.track not in nests:
                            nests[span.track] = _Nest(write, *ids.of(span.track))
                        nests[span.track].add(span, levels(span.stack))
        if tracks.covers(time_of(snapshots)):
            findings.add(snapshots)
            hosts.add(snapshots)
        for track in [track for track in nests if track.group not in present]:
            nests.pop(track).close(early=True)
    for nest in nests.values():
        nest.close()
    findings.close()
    for event in (*ids.names(groups := tracks.groups), *hosts.close(len(groups) + 1)):
        write(encode(event) + b",\n")
    write(encode(_metadata("process_sort_index", _HOST_PID, sort_index=0)) + b",\n")
    write(encode(_metadata("process_name", _HOST_PID, name=tracks.title)) + b"\n]}\n")
    lack = "Stacks without a timeline are left out. Use --format speedscope, or save the lines with --timeline."
    return tracks.notes + [lack] * tracks.lacked_timelines


class _Ids:
    """A process keeps its PID, unless an earlier one has had it."""

    def __init__(self) -> None:
        self.spare = itertools.count(_HOST_PID + 1)
        self._pids: dict[Group, int] = {}
        self._tids: dict[Track, int] = {}
        self._taken: set[int] = set()

    def of(self, track: Track) -> tuple[int, int]:
        if (group := track.group) not in self._pids:
            free = 0 < group.pid < _HOST_PID and group.pid not in self._taken
            self._pids[group] = self._tids[track] = group.pid if free else next(self.spare)
            self._taken.add(group.pid)
        elif track not in self._tids:
            self._tids[track] = next(self.spare)
        return self._pids[group], self._tids[track]

    def names(self, groups: list[Group]) -> Iterator[dict[str, Any]]:
        for place, group in enumerate(filter(self._pids.__contains__, groups), 1):
            pid = self._pids[group]
            yield _metadata("process_name", pid, name=group.name + f", PID {group.pid}" * (pid != group.pid))
            yield _metadata("process_sort_index", pid, sort_index=place)
            for track in filter(self._tids.__contains__, group.tracks.values()):
                yield _metadata("thread_name", pid, name=f"{track.name} (sampled)") | {"tid": self._tids[track]}


class _Hosts:
    """Of several, each has a group for its counters. Spans there mark when it was not reached, or not seen."""

    def __init__(self, write: Write, tracks: Tracks, ids: _Ids) -> None:
        self._write, self._tracks, self._ids = write, tracks, ids
        self._pids: dict[str, int] = {}
        self._absences: dict[str, dict[str, Any]] = {}
        self._named: set[int] = set()
        self._latest: Round = ()

    def pid_of(self, snapshot: Snapshot) -> int:
        if not self._tracks.latest[1:]:
            return _HOST_PID
        if snapshot.host.name not in self._pids:
            self._pids[snapshot.host.name] = next(self._ids.spare)
        return self._pids[snapshot.host.name]

    def add(self, snapshots: Round) -> None:
        began = (
            time_of(self._latest) if self._latest else time_of(snapshots) - timedelta(seconds=interval_of(snapshots))
        )
        self._latest, (began_us, now_us) = snapshots, map(self._tracks.time_us, (began, time_of(snapshots)))
        for snapshot in snapshots:
            name, transport = snapshot.host.name, snapshot.source("transport")
            if snapshot.unseen_s:
                pid, (start_us, end_us) = self.pid_of(snapshot), map(self._tracks.time_us, gap_of(snapshot))
                start_us = min(max(start_us, began_us), end_us)  # not into a time in which it was not reached
                gap = {"ph": "X", "name": "not seen", "cat": "gap", "pid": pid, "tid": pid, "ts": start_us}
                self._write(encode(gap | {"dur": end_us - start_us}) + b",\n")
                self._named.add(pid)
            if transport and not snapshot.reached:
                pid = self.pid_of(snapshot)
                event = {"ph": "X", "name": "not reached", "cat": "transport", "pid": pid, "tid": pid, "ts": began_us}
                absence = self._absences.setdefault(name, event)
                absence |= {"dur": max(now_us - absence["ts"], 1), "args": {"detail": transport.detail}}
                self._named.add(pid)
            elif name in self._absences:
                self._write(encode(self._absences.pop(name)) + b",\n")

    def close(self, first_place: int) -> Iterator[dict[str, Any]]:
        yield from self._absences.values()
        for place, snapshot in enumerate(self._latest, first_place):
            if (pid := self.pid_of(snapshot)) != _HOST_PID:
                yield _metadata("process_name", pid, name=host_name(snapshot))
                yield _metadata("process_sort_index", pid, sort_index=place)
            if pid in self._named:
                yield _metadata("thread_name", pid, name="connection" if snapshot.remote else "gaps") | {"tid": pid}


class _Nest:
    """Joins neighbouring spans into one event, level by level, for as long as they agree."""

    def __init__(self, write: Write, pid: int, tid: int) -> None:
        self._write = write
        self._form = b'{"ph":"X","name":%%b,"cat":"%%b,sampled","ts":%%d,"dur":%%d,"pid":%d,"tid":%d},\n' % (pid, tid)
        self._names: tuple[bytes, ...] = ()
        self._starts_us: list[int] = []
        self._end_us = 0

    def add(self, span: Span, names: tuple[bytes, ...]) -> None:
        shared = 0
        for before, now in zip(() if span.gap_us else self._names, names, strict=False):
            if before != now:
                break
            shared += 1
        self.close(shared, early=shared < len(names) and names[shared] in self._names[shared:])
        self._starts_us += [span.start_us] * (len(names) - shared)
        self._names, self._end_us = names, span.end_us

    def close(self, kept: int = 0, *, early: bool = False) -> None:
        """Outermost first, which is how viewers order events with the same times."""
        # Where one event ends as another of its name begins, speedscope takes them for one, and loses the nesting.
        form, end_us = self._form, self._end_us - early
        levels = zip(self._names[kept:], _KINDS[kept:], self._starts_us[kept:], strict=False)
        self._write(b"".join([form % (name, kind, start_us, end_us - start_us) for name, kind, start_us in levels]))
        del self._starts_us[kept:]


class _Findings:
    """Findings overlap without nesting, so each one that lasts has a thread to itself."""

    def __init__(self, write: Write, tracks: Tracks, ids: _Ids) -> None:
        self._write, self._tracks, self._ids = write, tracks, ids
        self._open: dict[str, dict[str, Any]] = {}
        self._versions: dict[str, FindingVersions] = {}
        self._free: dict[str, list[tuple[int, int]]] = {}  # by kind: a thread, and since when
        self._resumed_us = 0  # the end of the last gap

    def close(self, kept: Container[str] = ()) -> None:
        for key in [key for key in self._open if key not in kept]:
            event, _ = self._open.pop(key), self._versions.pop(key)
            self._write(encode(event) + b",\n")
            self._free.setdefault(event["name"], []).append((event["tid"], event["ts"] + event["dur"] + 1))

    def add(self, snapshots: Round) -> None:
        current = {each.id: each for each in gather_findings(snapshots)[:_MOST_FINDINGS]}
        self.close(() if unseen_of(snapshots) else current)
        now_us = self._tracks.time_us(time_of(snapshots))
        if unseen_of(snapshots):
            self._resumed_us = now_us - round((interval_of(snapshots) - unseen_of(snapshots)) * 1e6)
        for key, finding in current.items():
            if key not in self._open:
                tid, free_us = self._thread_for(kind := label(finding.kind))
                start_us = max(min(self._tracks.time_us(finding.since), now_us - 1), free_us, self._resumed_us)
                self._open[key] = {"ph": "X", "name": kind, "cat": "finding", "pid": _HOST_PID, "tid": tid}
                self._open[key]["ts"], self._versions[key] = start_us, FindingVersions()
            event = self._open[key]
            event["dur"] = max(now_us - event["ts"], 1)
            event["args"] = _describe(self._versions[key].add(finding, time_of(snapshots)))

    def _thread_for(self, kind: str) -> tuple[int, int]:
        if self._free.get(kind):
            return self._free[kind].pop()
        tid = next(self._ids.spare)
        self._write(encode(_metadata("thread_name", _HOST_PID, name=f"finding: {kind}") | {"tid": tid}) + b",\n")
        return tid, 0


def _describe(finding: Finding) -> dict[str, object]:
    fields = ("severity", "summary", "advice", "site", "host", "pids", "ranks", "figures_at")
    return {name: getattr(finding, name) for name in fields}


def _levels_in(profile: Profile) -> Callable[[TimedStack], tuple[bytes, ...]]:
    frame = functools.cache(lambda index: _quoted_frame(profile.frames[index]))

    @functools.cache
    def levels(phase: str, op: str, frames: tuple[int, ...]) -> tuple[bytes, ...]:
        return _quoted(phase), _quoted(op), *map(frame, frames[-_MOST_FRAMES:])

    return lambda stack: levels(stack.phase, stack.op, stack.frames)


@functools.lru_cache(2**14)
def _quoted_frame(frame: StackFrame) -> bytes:
    return encode(frame_name(frame))


@functools.lru_cache(2**12)
def _quoted(text: str) -> bytes:
    return encode(label(text))


def _metadata(kind: str, pid: int, **args: object) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": pid, "args": args}


def _counters(snapshot: Snapshot, pid: int, start_us: int) -> Iterator[bytes]:
    """Viewers hold a value until the next, so it stands at the start of the interval that it was measured over."""
    parts: list[tuple[str, object, tuple[str, ...]]] = [("", snapshot.host, HOST_FIGURES)]
    parts += [(f"GPU {gpu.index} ", gpu, _GPU_COUNTERS) for gpu in snapshot.gpus if gpu.state == "ok"]
    parts += [(f"{link.name} ", link, _LINK_COUNTERS) for link in snapshot.links]
    form = b'{"ph":"C","name":%%b,"pid":%d,"ts":%d,"args":{"value":%%a}},\n' % (pid, start_us)
    for prefix, part, names in parts:
        for name in names:
            if (value := getattr(part, name)) is not None and abs(value) < 2**63:
                yield form % (_quoted(prefix + name), value)
