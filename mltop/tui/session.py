"""Runs the app in the real terminal, and ends it when the terminal or the system says so."""

import contextlib
import gc
import os
import select
import signal
import sys
import threading
from types import FrameType

from mltop.analysis.profile.ruleset import load_ruleset
from mltop.feeds.feed import Feed
from mltop.feeds.replay.feed import ReplayFeed
from mltop.tui.inbox import Inbox
from mltop.tui.settings import Settings

# How long the app gets to restore the terminal, which may have stopped reading.
_GRACE_S = 2


def run_tui(feed: Feed, settings: Settings) -> None:
    with contextlib.closing(Inbox(feed, summarize=settings.remote)) as inbox:
        from mltop.tui.app import MltopApp  # Textual takes a while to load, and the first readings come meanwhile
        from mltop.tui.replay.app import ReplayApp

        app = ReplayApp(feed, inbox, settings) if isinstance(feed, ReplayFeed) else MltopApp(feed, inbox, settings)

        def exit_now(number: int) -> None:
            inbox.close()
            os._exit(128 + number)

        def leave(number: int, frame: FrameType | None) -> None:
            timer = threading.Timer(_GRACE_S, exit_now, (number,))
            timer.daemon = True
            timer.start()
            # Only a call from another thread wakes the app's loop, and a signal handler runs on the loop's own.
            threading.Thread(target=lambda: app.call_later(app.exit, return_code=128 + number), daemon=True).start()

        def await_hangup() -> None:
            # No SIGHUP comes when mltop is outside the terminal's session, and reading a dead terminal spins.
            terminal = select.poll()
            terminal.register(sys.stdin, select.POLLHUP)
            terminal.poll()
            exit_now(signal.SIGHUP)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, leave)
        threading.Thread(target=await_hangup, name="hangup", daemon=True).start()
        if settings.remote:
            load_ruleset()  # now, so that the first host opens at once
        # A cluster's feed works in long bursts, and a key needs the GIL anew after each system call.
        sys.setswitchinterval(0.0005)
        gc.freeze()
        app.run()
    if inbox.failure:
        raise inbox.failure
    sys.exit(app.return_code)
