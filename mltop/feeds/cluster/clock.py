"""Estimates how far a host's clock is from ours."""

from collections import deque
from datetime import timedelta
from typing import NamedTuple

from msgspec.structs import replace

from mltop.model.snapshot import Snapshot

_KEPT = 12


class Offset(NamedTuple):
    ahead_s: float
    error_s: float


class Clock:
    """A host's clock, estimated as NTP does. It was read within a round trip, so the shortest trip says most."""

    def __init__(self) -> None:
        self._trips: deque[Offset] = deque(maxlen=_KEPT)

    def add(self, sent_at: float, node_time: float, received_at: float) -> None:
        if not (0 <= received_at - sent_at < 3600 and abs(node_time - sent_at) < 1e10):
            return
        trip = Offset(node_time - (sent_at + received_at) / 2, (received_at - sent_at) / 2)
        if any(abs(each.ahead_s - trip.ahead_s) > each.error_s + trip.error_s + 0.01 for each in self._trips):
            self._trips.clear()  # one of the clocks was set
        self._trips.append(trip)

    @property
    def offset(self) -> Offset | None:
        if not self._trips:
            return None
        ahead_s, error_s = min(self._trips, key=lambda each: each.error_s)
        # Clocks that may agree probably do, and better than one trip can tell.
        if abs(ahead_s) <= error_s:
            return Offset(0, round(error_s + abs(ahead_s), 6))
        return Offset(round(ahead_s, 6), round(error_s, 6))


def on_our_clock(snapshot: Snapshot, ahead_s: float) -> Snapshot:
    """Return the snapshot with its times corrected. A process's start time stays, since it is part of its key."""
    if not ahead_s:
        return snapshot
    shift = timedelta(seconds=ahead_s)
    gpus = (
        replace(gpu, xids=gpu.xids and tuple(replace(xid, time=xid.time - shift) for xid in gpu.xids))
        for gpu in snapshot.gpus
    )
    return replace(snapshot, time=snapshot.time - shift, gpus=tuple(gpus))
