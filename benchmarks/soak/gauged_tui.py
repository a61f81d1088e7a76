"""The TUI on the live feed, at a shorter interval than the command line takes. It logs a gauge now and then."""

import contextlib
import gc
import json
import math
import sys
from collections.abc import AsyncGenerator
from pathlib import Path

from benchmarks.soak.gauges import read_gauge
from mltop.feeds.feed import FeedOptions
from mltop.feeds.local import open_local_feed
from mltop.feeds.ticks import TickingFeed
from mltop.model.snapshot import Round
from mltop.tui.session import run_tui
from mltop.tui.settings import Settings

_INTERVAL_S = 0.02
_TICKS_A_GAUGE = 50


class _Gauged:
    def __init__(self, feed: TickingFeed, log: Path) -> None:
        self._feed, self._log = feed, log
        self.commands, self.look_at = feed.commands, feed.look_at

    async def rounds(self, duration_s: float = math.inf) -> AsyncGenerator[Round, None]:
        tick, sampled = 0, set[int]()
        async with contextlib.aclosing(self._feed.rounds(duration_s)) as rounds:
            async for snapshots in rounds:
                sampled |= {each.pid for each in snapshots[0].processes if each.profile}
                if (tick := tick + 1) % _TICKS_A_GAUGE == 0:
                    with self._log.open("a") as log:
                        print(json.dumps({"gauge": read_gauge(tick), "sampled": [*sampled]}), file=log)
                    sampled.clear()
                yield snapshots


def main(log: str, sysfs: str, *gpus: str) -> None:
    gc.set_threshold(20_000)  # as the command line does
    wanted = FeedOptions(gpus=gpus, sysfs=Path(sysfs), interval_s=_INTERVAL_S, timeline=True, interactive=True)
    feed = open_local_feed(wanted)
    run_tui(_Gauged(feed, Path(log)), Settings(interval_s=_INTERVAL_S, readonly=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
