"""Snapshots of this machine."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from mltop.analysis.assembler import Assembler
from mltop.analysis.averages import Averages
from mltop.analysis.jobs.attachment import Attachment
from mltop.analysis.network.per_step import StepTraffic
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.analysis.selection import select, with_peers
from mltop.diagnosis.cluster.facts import Facts
from mltop.diagnosis.diagnosis import WINDOW_S, Diagnosis
from mltop.feeds.feed import FeedOptions, check_gpus
from mltop.feeds.host import HostFeed
from mltop.feeds.live.machine import Machine, MachineOptions
from mltop.feeds.live.native import NativeCaptures, first_rank
from mltop.feeds.live.nccl import NcclWatch
from mltop.feeds.live.targets import check_named, explained, is_running
from mltop.feeds.metronome import metronome
from mltop.model.exits import EXITED, find_exited
from mltop.model.process import Process, ProcessKey
from mltop.model.profile import LIVE_WINDOW_S
from mltop.model.rounds import LEAST_GAP_S, GapDetector
from mltop.model.secrets import mask_variable
from mltop.model.snapshot import Round, Snapshot, Source
from mltop.model.text import valid

if TYPE_CHECKING:
    from mltop.feeds.live.sampling import Sampling
    from mltop.model.capture import Capture

TICK_DEADLINE_S = 0.4
# Where only complete figures are of use, the driver gets longer to start, but output still comes within 3 s.
STARTUP_DEADLINE_S = 1.5
_QUICK_TICKS, _QUICK_TICK_S = 5, 0.25
_NATIVE_TICK_S = 0.5
_MEASURING_TRIES = 3
_MOST_DETAILED = 32  # the processes whose threads a thorough look reads
_STACKS_OFF = "No stacks were taken: --no-stacks is set, or this is one-shot output without --pid or --duration."


class LiveFeed(HostFeed):
    def __init__(self, options: FeedOptions, machine: MachineOptions) -> None:
        check_named(options.pids, options.selection.users)
        self._options = options
        self._sample_cores = machine.sample_cores
        self._ruleset = load_ruleset(options.rule_files)
        self._attachment = Attachment(options.pids)
        self._assembler = Assembler(self._ruleset, self._attachment, options.slurm)
        self._machine = Machine(self._ruleset, machine)
        self._step_traffic = StepTraffic()
        self._nccl = NcclWatch(ras=options.nccl_ras)
        self._diagnosis = Diagnosis()
        self._of_slurm_job: Collection[int] = ()
        self._window_s: float = LIVE_WINDOW_S
        self._sampling: Sampling | None = None
        self._native = NativeCaptures(self._ruleset, self._machine.processes.find)
        self._gap_detector = GapDetector(
            options.interval_s, fixed=not options.joined
        )  # a hub lengthens its rounds as it needs
        self._stopping = threading.Event()
        self._announce_native = options.announce_native  # None once that capture has started
        self._focus: Collection[ProcessKey] | None = None  # until told otherwise, the focus is on `pids`

    def rounds(self, duration_s: float = math.inf) -> AsyncGenerator[Round, None]:
        return self.paced(metronome(self._options.interval_s, duration_s))

    async def paced(self, next_tick: Callable[[], Awaitable[bool]]) -> AsyncGenerator[Round, None]:
        interval_s = self._options.interval_s
        diagnosis = self._diagnose(max(WINDOW_S, 3 * interval_s), steady=True)
        with self._running():
            if self._options.interactive:
                # Quick ticks at first, until there are rates and the first stacks.
                for tick in range(_QUICK_TICKS):
                    snapshot = diagnosis.attach(self._complete(*await self._tick(TICK_DEADLINE_S)))
                    yield (snapshot,)
                    if tick and all(each.profile_state != "pending" for each in snapshot.processes):
                        break
                    await asyncio.sleep(min(interval_s, _QUICK_TICK_S))
            else:
                diagnosis.note((await self._tick(STARTUP_DEADLINE_S))[0])
            before: tuple[Process, ...] = ()
            last = False
            while not last:
                last = await next_tick()
                snapshot, now = await self._tick(TICK_DEADLINE_S, last=last)
                exited = self._find_exited(before, snapshot)
                if exited and self._sampling:
                    await self._sampling.collect_remains(TICK_DEADLINE_S / 2)
                before = snapshot.processes
                yield (_judge(diagnosis, self._complete(replace(snapshot, processes=before + exited), now)),)

    async def measure(self, duration_s: float) -> Round:
        if self._announce_native:
            return (await self._measure_native(duration_s),)
        averages, ticks = Averages(), math.ceil(duration_s)
        diagnosis = self._diagnose(duration_s, steady=False)
        self._window_s, self._gap_detector = duration_s, GapDetector(duration_s / ticks, fixed=True)
        with self._running():
            snapshot, now = await self._tick(STARTUP_DEADLINE_S)
            start, tick, tries = now, 0, _MEASURING_TRIES
            diagnosis.note(snapshot)
            while tick < ticks:
                tick += 1
                await asyncio.sleep((due := start + duration_s * tick / ticks) - time.monotonic())
                # What was seen before a gap is forgotten, so the window begins anew.
                again = tries > 1 and time.monotonic() > due + LEAST_GAP_S
                snapshot, now = await self._tick(TICK_DEADLINE_S, last=tick == ticks and not again)
                # A job that hangs halfway has shown its step time only before.
                diagnosis.note(
                    self._sampling.attach(snapshot, now) if self._sampling and self._options.thorough else snapshot
                )
                snapshot = averages.add(snapshot)
                if self._attachment.ended:
                    break
                if again:
                    averages, start, tick, tries = Averages(), now, 0, tries - 1
            return (diagnosis.judge(self._complete(snapshot, now)),)

    @property
    def attached(self) -> Collection[int]:
        return self._attachment.members

    @property
    def facts(self) -> Facts:
        return replace(self._diagnosis.facts, masters=self._assembler.masters)

    def focus(self, processes: Collection[ProcessKey]) -> None:
        self._focus = processes

    def set_window(self, window_s: float) -> None:
        self._window_s = window_s

    def capture_native(self, process: ProcessKey) -> None:
        self._native.start(process, self._options.native_s)

    def capture_ops(self, process: ProcessKey) -> "Capture":
        from mltop.feeds.live.capture import capture_one

        return capture_one(process, self._stopping)

    def send_signal(self, process: ProcessKey, number: int) -> None:
        with explained(process[0]):
            self._machine.processes.find(process).send_signal(number)

    def read_environment(self, process: ProcessKey) -> dict[str, str]:
        with explained(process[0]):
            variables = self._machine.processes.find(process).environ()
        return {valid(name): mask_variable(name, valid(value)) for name, value in sorted(variables.items())}

    async def _measure_native(self, duration_s: float) -> Snapshot:
        """Lasts as long as the capture, whose profile takes the place of the usual one."""
        averages, last = Averages(), False
        diagnosis = Diagnosis(duration_s, steady=False, attached=True)
        self._window_s = duration_s
        with self._running():
            _, start = await self._tick(STARTUP_DEADLINE_S)
            while not last:
                await asyncio.sleep(_NATIVE_TICK_S)
                pending = self._announce_native and time.monotonic() < start + duration_s
                last = self._attachment.ended or not (pending or self._native.running)
                snapshot, now = await self._tick(TICK_DEADLINE_S, last=last)
                diagnosis.note(snapshot)
                snapshot = averages.add(snapshot)
            snapshot = diagnosis.judge(self._complete(snapshot, now))
        processes = (
            replace(each, profile=each.native.profile, profile_state="ok", profile_detail=None)
            if each.native and each.native.profile
            else each
            for each in snapshot.processes
        )
        return replace(snapshot, processes=tuple(processes))

    def _diagnose(self, window_s: float, *, steady: bool) -> Diagnosis:
        options = self._options
        self._diagnosis = Diagnosis(window_s, steady=steady, attached=options.only_attached, joined=options.joined)
        return self._diagnosis

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._machine.close)
            cleanup.callback(self._native.close)
            cleanup.callback(self._nccl.close)
            cleanup.callback(self._stopping.set)
            if self._options.stacks:
                from mltop.analysis.profile.profiles import Profiles
                from mltop.feeds.live.sampling import Sampling

                self._profiles = Profiles(self._ruleset, timeline=self._options.timeline)
                self._sampling = Sampling(self._profiles, self._ruleset, self._sample_cores)
                cleanup.callback(self._sampling.close)
            yield

    async def _tick(self, timeout_s: float, *, last: bool = False) -> tuple[Snapshot, float]:
        detailed = self._focused_pids() or self._attachment.anchors
        self._machine.processes.detailed_pids = (
            sorted(detailed)[:_MOST_DETAILED] if self._options.thorough or self._options.slurm else detailed
        )
        readings = await self._machine.read(self._attachment.anchors, timeout_s, last=last)
        snapshot = self._assembler.assemble(readings)
        if unseen_s := self._gap_detector.unseen_in(snapshot.interval_s):
            snapshot = replace(snapshot, unseen_s=unseen_s)
            if self._sampling:
                self._profiles.resume(readings.now, unseen_s)
        if not snapshot.interval_s:
            check_gpus(snapshot, self._options)
        pids = with_peers(snapshot, self.attached) if self._options.thorough else self.attached
        snapshot = select(snapshot, self._options.selection, pids if self._options.only_attached else None)
        if self._options.thorough:
            self._focus = [each.key for each in snapshot.processes]
        if self._options.slurm:
            self._of_slurm_job = [each.pid for each in snapshot.processes]
        if self._announce_native and not last and (target := first_rank(snapshot.processes)):
            self._announce_native(target)
            self._announce_native = None
            self.capture_native(target.key)
        self._native.follow(snapshot)
        if self._sampling:
            self._profiles.set_window(self._window_s)
            await self._sampling.collect(snapshot, readings, self._focused_pids(), TICK_DEADLINE_S / 2, last=last)
        await self._nccl.collect(snapshot, TICK_DEADLINE_S / 2, last=last)
        return snapshot, readings.now

    def _find_exited(self, before: tuple[Process, ...], snapshot: Snapshot) -> tuple[Process, ...]:
        listed = {each.pid for each in snapshot.processes}
        return find_exited(before, lambda pid: pid in listed or is_running(pid)) if self._options.farewells else ()

    def _focused_pids(self) -> Collection[int]:
        return (self.attached if self._focus is None else {pid for pid, _ in self._focus}) or self._of_slurm_job

    def _complete(self, snapshot: Snapshot, now: float) -> Snapshot:
        if self._sampling:
            snapshot = self._sampling.attach(snapshot, now)
        else:
            off = Source(name="stacks", state="unavailable", detail=_STACKS_OFF)
            snapshot = replace(snapshot, sources=(*snapshot.sources, off))
        snapshot = self._step_traffic.attach(self._native.attach(snapshot, now))
        snapshot = self._nccl.attach(snapshot, now)
        gone = [str(pid) for pid in self._attachment.asked if pid not in self._attachment.anchors]
        if gone and not self._options.interactive:
            state = "unavailable" if self._attachment.ended else "ok"
            who = f"PIDs {', '.join(gone)} have" if gone[1:] else f"PID {gone[0]} has"
            detail = f"{who} exited. Run mltop without --pid to see what is left."
            sources = (
                replace(each, state=state, detail=detail) if each.name == "stacks" else each
                for each in snapshot.sources
            )
            snapshot = replace(snapshot, sources=tuple(sources))
        return snapshot


def _judge(diagnosis: Diagnosis, snapshot: Snapshot) -> Snapshot:
    if not (exited := tuple(each for each in snapshot.processes if each.state == EXITED)):
        return diagnosis.attach(snapshot)
    running = tuple(each for each in snapshot.processes if each.state != EXITED)
    return replace(diagnosis.attach(replace(snapshot, processes=running)), processes=running + exited)
