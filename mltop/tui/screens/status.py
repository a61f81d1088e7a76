"""The right end of the heading: where the figures come from, and when."""

from mltop.model.snapshot import Snapshot
from mltop.model.units import duration
from mltop.tui.context import Context
from mltop.views.heading import SIMULATED
from mltop.views.lines import Line, dim, join, plain


def status(context: Context, snapshot: Snapshot, *, narrow: bool, live: bool) -> Line:
    """Return the status marks and the clock. `live` is False while the screen shows an earlier measurement."""
    playback, origin = context.playback, SIMULATED if snapshot.simulated else []
    if context.host and snapshot.remote and snapshot.remote.summary and not playback.outage:
        origin = join([dim("summary"), origin], " ")
    if replay := context.replay:
        stamp = [] if narrow else plain(f"{snapshot.time.astimezone():%b %d %H:%M:%S}")
        return join([origin, replay.status, stamp], " ") + dim(" ")
    behind_s = round((playback.live.snapshots[-1].time - snapshot.time).total_seconds())
    paused: Line = [(f" PAUSED -{duration(behind_s)} ", "selected")] if playback.paused else []
    pace: Line = [("LIVE ", "good"), (duration(context.settings.interval_s), "dim")] if live else []
    clock = [] if narrow else plain(f"{snapshot.time.astimezone():%H:%M:%S}")
    outage: Line = [(f" {playback.outage.badge} ", "selected")] if playback.outage else []
    marks = join([origin, outage, paused], " ") or pace
    return join([marks, clock], " ") + dim(" ")
