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
        from mltop.tui.app import MltopApp, Quit  # Textual takes a while to load, and the first readings come meanwhile
        from mltop.tui.replay.app import ReplayApp

        app = ReplayApp(feed, inbox, settings) if isinstance(feed, ReplayFeed) else MltopApp(feed, inbox, settings)

        def leave(number: int, frame: FrameType | None = None) -> None:
            def force() -> None:
                inbox.close()
                os._exit(128 + number)

            timer = threading.Timer(_GRACE_S, force)
            timer.daemon = True
            timer.start()
            # Posting from another thread wakes the loop. A signal handler runs on the loop's own.
            threading.Thread(target=app.post_message, args=(Quit(128 + number),), daemon=True).start()

        def await_hangup() -> None:
            # No SIGHUP comes when mltop is outside the terminal's session, and reading a dead terminal spins.
            terminal = select.poll()
            terminal.register(sys.stdin, select.POLLHUP)
            terminal.poll()
            inbox.close()
            os._exit(128 + signal.SIGHUP)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, leave)
        threading.Thread(target=await_hangup, name="hangup", daemon=True).start()
        if settings.remote:
            load_ruleset()  # or the first host would be slow to open
        _prioritize_keys()
        app.run()
    if inbox.failure:
        raise inbox.failure
    sys.exit(app.return_code)


def _prioritize_keys() -> None:
    """With many hosts or processes the feed works in long bursts."""
    sys.setswitchinterval(0.0005)  # a key needs the interpreter lock anew after each system call
    gc.freeze()
