"""Snapshots of the simulated node."""

import asyncio
import itertools
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from datetime import datetime, timezone
from typing import NoReturn

from msgspec.structs import replace

from mltop.analysis.assembler import Assembler
from mltop.analysis.averages import Averages
from mltop.analysis.jobs.attachment import Attachment
from mltop.analysis.network.nccl.tracker import NcclTracker
from mltop.analysis.network.per_step import StepTraffic
from mltop.analysis.profile.profiles import Profiles
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.analysis.selection import select, with_peers
from mltop.diagnosis.cluster.facts import Facts
from mltop.diagnosis.diagnosis import Diagnosis
from mltop.feeds.demo.node import DemoNode
from mltop.feeds.demo.programs import SOURCE_LINES
from mltop.feeds.demo.script import SCRIPT, WARM_UP_S, Seat
from mltop.feeds.feed import FeedError, FeedOptions, check_gpus
from mltop.feeds.host import HostFeed
from mltop.model.process import ProcessKey
from mltop.model.profile import LIVE_WINDOW_S
from mltop.model.snapshot import Round, Snapshot

_RATE_HZ = 25
_SHORTEST_S = 0.05


class DemoFeed(HostFeed):
    def __init__(
        self, options: FeedOptions, start: datetime | None = None, scene: str = "straggler", seat: Seat | None = None
    ) -> None:
        self._options = options
        self._scene = SCRIPT[scene]
        self._node = DemoNode(start or datetime.now(timezone.utc), self._scene, seat or Seat())
        known = {reading.process.pid for reading in self._node.processes()}
        if missing := [pid for pid in options.pids if pid not in known]:
            raise FeedError(f"the simulated node has no process with PID {missing[0]}")
        self._attachment = Attachment(options.pids)
        self._assembler = Assembler(load_ruleset(options.rule_files), self._attachment)
        self._profiles = Profiles(load_ruleset(options.rule_files), timeline=options.timeline)
        self._step_traffic, self._nccl = StepTraffic(), NcclTracker()
        self._diagnosis = Diagnosis(attached=options.only_attached, joined=options.joined)
        self._window_s: float = LIVE_WINDOW_S

    async def rounds(self, duration_s: float = math.inf) -> AsyncGenerator[Round, None]:
        for snapshot in self.warm_up():
            if self._options.interactive:
                yield (snapshot,)
        interval_s = self._options.interval_s
        for count in itertools.count(1):
            await asyncio.sleep(interval_s)
            yield (self.play(interval_s),)
            if (count + 0.99) * interval_s > duration_s:
                return

    async def paced(self, next_tick: Callable[[], Awaitable[bool]]) -> AsyncGenerator[Round, None]:
        self.warm_up()
        last = False
        while not last:
            last = await next_tick()
            yield (self.play(max((datetime.now(timezone.utc) - self._node.time).total_seconds(), _SHORTEST_S)),)

    async def measure(self, duration_s: float) -> Round:
        """At once: simulated time needs no waiting for. The findings of a short time draw on the past as well."""
        past = self._play_past()
        self._window_s = max(duration_s, LIVE_WINDOW_S)
        diagnosis = self._diagnosis = Diagnosis(
            self._window_s, steady=False, attached=self._options.only_attached, joined=self._options.joined
        )
        for snapshot in past[len(past) - math.ceil(self._window_s - duration_s) :]:
            diagnosis.attach(snapshot)
        averages, ticks = Averages(), math.ceil(duration_s)
        for _ in range(ticks):
            snapshot = averages.add(diagnosis.attach(self._advance(duration_s / ticks)))
        return (snapshot,)

    def warm_up(self) -> list[Snapshot]:
        """The past, so that graphs, profiles and findings are there from the start."""
        return [self._diagnosis.attach(snapshot) for snapshot in self._play_past()]

    def play(self, seconds: float) -> Snapshot:
        """The next snapshot, at once."""
        return self._diagnosis.attach(self._advance(seconds))

    @property
    def attached(self) -> Collection[int]:
        return self._attachment.members

    @property
    def facts(self) -> Facts:
        return self._diagnosis.facts

    def focus(self, processes: Collection[ProcessKey]) -> None:
        """Simulated samples cost nothing, so every process already has all the attention it can get."""

    def set_window(self, window_s: float) -> None:
        self._window_s = window_s

    def capture_native(self, process: ProcessKey) -> None:
        raise FeedError("This process is simulated, and has no native stacks.")

    def capture_ops(self, process: ProcessKey) -> NoReturn:
        raise FeedError("This process is simulated, and has no profiler.")

    def send_signal(self, process: ProcessKey, number: int) -> None:
        raise FeedError("This process is simulated, so no signal was sent.")

    def read_environment(self, process: ProcessKey) -> dict[str, str]:
        raise FeedError("This process is simulated, and has no environment.")

    def _play_past(self) -> list[Snapshot]:
        """Only its end is worth sampling."""
        return [self._advance(1, sampled=second >= WARM_UP_S - self._scene.sampled_s) for second in range(WARM_UP_S)]

    def _advance(self, seconds: float, *, sampled: bool = True) -> Snapshot:
        snapshot = self._assembler.assemble(self._node.advance(seconds))
        check_gpus(snapshot, self._options)
        pids = with_peers(snapshot, self.attached) if self._options.thorough else self.attached
        snapshot = select(snapshot, self._options.selection, pids if self._options.only_attached else None)
        working = [
            each for process in snapshot.processes for each in (process, *process.workers) if each.role != "launcher"
        ]
        if self._options.stacks and sampled:
            self._profiles.set_window(self._window_s)
            self._profiles.add(self._node.stacks(working, _RATE_HZ))
        lines = {process.key: SOURCE_LINES for process in working}
        snapshot = self._step_traffic.attach(self._profiles.attach(snapshot, lines, self._node.now))
        if sampled:
            self._nccl.add(self._node.nccl(snapshot.processes))
        return replace(snapshot, processes=self._nccl.attach(snapshot, ()))
