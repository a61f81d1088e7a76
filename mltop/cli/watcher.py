"""The work of `mltop watch`: follows a feed until the job ends, tells of its findings, and writes the report."""

import asyncio
import contextlib
import copy
import math
import os
import select
import signal
import socket
import time
from datetime import datetime, timedelta, timezone

from msgspec.structs import replace

from mltop.analysis.profile.ruleset import load_ruleset
from mltop.analysis.selection import SelectionError
from mltop.cli.options import fail_status
from mltop.cli.outlets import Outlets
from mltop.cli.printing import warn
from mltop.cli.record import follow, store
from mltop.cli.supervisor import PASSED_ON
from mltop.cli.target import Target, open_feed
from mltop.feeds.feed import FeedError
from mltop.feeds.live.command import Command
from mltop.feeds.ticks import TickingFeed
from mltop.model.process import EXITED
from mltop.model.snapshot import Host, Round, Snapshot
from mltop.model.text import valid
from mltop.outputs.notifier import LAST_S, Notifier
from mltop.outputs.text.watch import Changes, draw_report
from mltop.outputs.text.why import as_run_report
from mltop.recording.account.account import Account, add_round
from mltop.recording.account.verdict import judge_run
from mltop.recording.limits import RecordingError
from mltop.recording.writer import Writer

_POLL_S, _IDLE_POLL_S = 0.1, 1.0  # while an end is near, and otherwise
_SETTLING_S = 4  # from the command's exit, for its ranks' ends to be read
_TERMINATING_S = 1.5  # from SIGTERM to the report, since SIGKILL may follow soon
_FATAL_S = 300  # a job that goes on for longer after SIGTERM has outlived it


class Watcher:
    def __init__(
        self,
        target: Target,
        outlets: Outlets,
        writer: Writer | None,
        program: str | None,
        command: Command | None = None,
    ) -> None:
        self._target, self._outlets, self._writer, self._command = target, outlets, writer, command
        self._notifier = Notifier(program, warn) if program else None
        self._changes, self._signatures = Changes(), load_ruleset(target.rule_files).signatures
        self._account: Account | None = None
        self._failed = False  # to write a file
        self._signal, self._stop_at = 0, math.inf  # the signal that ends the watch itself
        self._news = command.news if command else None
        self._status: int | None = None  # the command's
        self._settled_at = math.inf
        self._terminated_at = -math.inf  # when the command was last sent SIGTERM
        self._report_at = math.inf  # of the report for a command that is still running after that
        self._reported = False
        self._woken = asyncio.Event()  # by a signal, the supervisor's news or the feed's end

    async def run(
        self, feed: TickingFeed | None = None, duration_s: float = math.inf, fail_on: str | None = None
    ) -> int:
        """Watch the feed, or else the command, and return the exit status."""
        self._handle_signals()
        try:
            with contextlib.suppress(FeedError):  # the command has ended already
                feed = feed or open_feed(self._target)
            following = asyncio.create_task(self._follow(feed, duration_s))
            following.add_done_callback(lambda _: self._woken.set())
            if self._news:
                asyncio.get_running_loop().add_reader(self._news, self._woken.set)
            await self._wait(feed, following)
            if self._command and (self._status is not None or not self._account):
                self._add(self._concluded(self._command))
            if not self._account:
                raise FeedError("the watch ended before its first snapshot")
            self._tell(self._account.last, last=True)
            following.cancel()
        finally:
            self._record(None)
        run = self._account.result()
        # A second report would repeat the one that was written at SIGTERM.
        repeats = self._reported and not self._outlets.rewrites and self._is_terminated
        reporting = [] if repeats else [self._write_report(self._account)]
        closing = [self._notifier.close()] if self._notifier else []
        await asyncio.gather(*reporting, *closing, asyncio.wait([following]))
        if self._signal or self._failed:
            return 128 + self._signal if self._signal else 1
        return fail_status(run.findings, judge_run(run), fail_on) if fail_on else 0

    @property
    def _is_terminated(self) -> bool:
        return time.monotonic() - self._terminated_at < _FATAL_S

    def _handle_signals(self) -> None:
        loop = asyncio.get_running_loop()

        def stop(number: int, _: object) -> None:
            # The job may have got the signal too, and its end is worth a short wait.
            self._stop_at = min(self._stop_at, time.monotonic() + _TERMINATING_S)
            if not self._command:
                signal.alarm(2 * LAST_S)  # in case something is stuck
            self._signal = number
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._woken.set)

        ending = {signal.SIGTERM} if self._command else {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
        for number in PASSED_ON if self._command else ending:
            if self._command or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, stop if number in ending else lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    async def _follow(self, feed: TickingFeed | None, duration_s: float) -> None:
        try:
            if feed:
                await follow(feed, duration_s, self._add)
        except Exception as error:
            if (not self._account and not self._command) or isinstance(error, SelectionError):
                raise
            self._failed = True
            warn(f"the watch has failed, and the report covers only the time until now: {error!r}")

    async def _wait(self, feed: TickingFeed | None, following: "asyncio.Task[None]") -> None:
        """Return when the job has ended and its end has been read, or the watch is to stop."""
        while (now := time.monotonic()) < min(self._stop_at, self._settled_at):
            self._read_news()
            if self._news and now - self._terminated_at < 2 * _TERMINATING_S:
                self._signal, self._stop_at = 0, math.inf  # that SIGTERM was meant for the job
            if feed and feed.ended and not self._command:  # its last round is on its way, and the alarm bounds that
                self._stop_at = math.inf
            if following.done() and not self._news:
                following.result()
                return
            if self._command and self._status is None and now >= self._report_at:
                await self._report_early(self._command)
            is_ending = min(self._stop_at, self._settled_at, self._report_at) < math.inf
            if feed and is_ending:
                feed.hurry()
            self._outlets.flush()
            self._woken.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._woken.wait(), _POLL_S if is_ending else _IDLE_POLL_S)

    def _read_news(self) -> None:
        """Take in what the supervisor has told. If that is killed, the command is like a job of --pid."""
        if not self._news or not select.select([self._news], [], [], 0)[0]:
            return
        words, now = os.read(self._news, 4096).split(), time.monotonic()
        if b"terminated" in words:
            if not self._is_terminated:
                self._report_at, self._reported = now + _TERMINATING_S, False
            self._terminated_at = now
        if words[-1:] != [b"terminated"]:
            asyncio.get_running_loop().remove_reader(self._news)
            self._news = None
            if words:
                self._status = int(words[-1])
                self._settled_at = min(now + _SETTLING_S * bool(self._account), self._report_at)

    async def _report_early(self, command: Command) -> None:
        """Report a job that has been sent SIGTERM and still runs. It may go on, so the account keeps none of that."""
        snapshots, account = self._concluded(command), copy.deepcopy(self._account)
        self._tell(snapshots, last=True)
        self._report_at, self._reported = math.inf, True
        await self._write_report(add_round(account, snapshots))

    def _concluded(self, command: Command) -> Round:
        """Return a round without new readings, in which the command has its ending."""
        now = datetime.now(timezone.utc)
        empty = Snapshot(time=now, interval_s=0, host=Host(name=valid(socket.gethostname())))
        last = self._account.last[0] if self._account else empty
        running = (each for each in last.processes if each.state != EXITED and self._status is None)
        processes = (replace(each, profile=each.profile and replace(each.profile, timeline=())) for each in running)
        last = replace(last, time=now, interval_s=0, unseen_s=0, processes=tuple(processes))
        if self._status is None and not self._is_terminated:
            return (last,)
        terminated = now - timedelta(seconds=time.monotonic() - self._terminated_at) if self._is_terminated else None
        ranks = self._account.last_with_job[0].processes if self._account else ()
        return (command.conclude(last, ranks, self._signatures, self._status, terminated),)

    def _add(self, snapshots: Round) -> None:
        self._record(snapshots)
        self._account = add_round(self._account, snapshots)
        if self._target.hosts and not self._target.slurm_job:
            empty = all(each.reached and not each.processes for each in snapshots)
            over = empty and any(each.endings for each in snapshots)
            self._settled_at = min(self._settled_at, time.monotonic() + _SETTLING_S) if over else math.inf
        self._tell(snapshots)

    def _tell(self, snapshots: Round, *, last: bool = False) -> None:
        if self._reported and self._is_terminated:
            (only,) = snapshots
            snapshots = (replace(only, findings=tuple(each for each in only.findings if each.kind != "killed")),)
        self._outlets.add_lines(list(self._changes.add(snapshots, last=last)))
        if self._notifier:
            self._notifier.add(self._changes.open, time.monotonic())

    def _record(self, snapshots: Round | None) -> None:
        """Add a round to the recording, or with None finish it."""
        if writer := self._writer:
            try:
                self._writer = None
                if snapshots:
                    store(writer, snapshots)
                    self._writer = writer
                else:
                    writer.close()
            except RecordingError as error:
                self._failed = True
                warn(f"{error}.")

    async def _write_report(self, account: Account) -> None:
        run = account.result()
        verdict = judge_run(run)
        document = as_run_report(account.last_with_job, run, verdict)
        self._failed |= not await self._outlets.write_report(document, draw_report(run, verdict))
