"""What mltop's own snapshots always satisfy, beyond their types. The screens and the exports rely on it."""

import re
from datetime import datetime

import msgspec

from mltop.model.profile import Profile
from mltop.model.progress import SETTINGS
from mltop.model.snapshot import Snapshot
from mltop.recording.limits import ENDINGS, HANG_COLUMNS, HANG_ROWS, PROCESS_GROUPS, QUOTED_LINES, STACK_DEPTH

_LONGEST_S = 10**8
# A field's value beyond 1e20 or below 1e-99, whose products and quotients overflow. In text, the quote is escaped.
_ABSURD = re.compile(rb'":(?<=\w":)-?(?:[0-9]{21}|[0-9.]+e(?:\+?[2-9][0-9]|[-+]?[0-9]{3}))')
# That pattern stops at every field. With all digits made 0, a search for its two shapes is far quicker.
_ZEROS, _EXPONENT = bytes.maketrans(b"123456789", b"0" * 9), re.compile(rb'0e[-+]?00+(?![\w"-])')
# A job's own numbers, and what follows from them, are real at any size that a float holds.
_JOBS_OWN = ("step", "total_steps", "epoch", "eta_s", "samples_per_s", "loss", "gradient_norm", "learning_rate")
_JOBS_KEYS = tuple(b'"%s' % name.encode() for name in (*_JOBS_OWN, *SETTINGS))
_BEYOND_FLOATS = re.compile(rb'":-?[0-9]{300}')


def check_snapshot(snapshot: Snapshot, encoded: bytes | bytearray | None = None) -> None:
    """Raise ValueError unless mltop could have made the snapshot. `encoded` is its JSON, if the caller has that."""
    family = [each for process in snapshot.processes for each in (process, *process.workers)]
    xid_times = (xid.time for gpu in snapshot.gpus for xid in gpu.xids or ())
    finding_times = (time for each in snapshot.findings for time in (each.since, each.until) if time)
    for time in (snapshot.time, *(each.start_time for each in family), *xid_times, *finding_times):
        check_time(time)
    for ending in (*snapshot.endings, *(each.ending for each in snapshot.findings if each.ending)):
        check_time(ending.time or snapshot.time)
    if len(snapshot.endings) > ENDINGS or any(len(each.lines) > QUOTED_LINES for each in snapshot.findings):
        raise ValueError("it has too many endings or quoted lines")
    if any(worker.workers for process in snapshot.processes for worker in process.workers):
        raise ValueError("a worker has workers")
    if not 0 <= snapshot.unseen_s <= snapshot.interval_s < _LONGEST_S:
        raise ValueError("its interval is out of range")
    encoded = encoded or msgspec.json.encode(snapshot)
    shapes = encoded.translate(_ZEROS)
    suspect = b"0" * 21 in shapes or _EXPONENT.search(shapes)
    for at in (found.start() for found in _ABSURD.finditer(encoded)) if suspect else ():
        if not encoded.endswith(_JOBS_KEYS, 0, at) or _BEYOND_FLOATS.match(encoded, at):
            raise ValueError("a number is out of range")
    for hang in (each.hang for each in snapshot.findings if each.hang):
        if len(hang.columns) > HANG_COLUMNS or any(len(each.calls) > HANG_ROWS for each in hang.columns):
            raise ValueError("a hang's table is too large")
    for process in family:
        if len(process.groups or ()) > PROCESS_GROUPS:
            raise ValueError("a process has too many groups")
        for profile in (process.profile, process.native and process.native.profile):
            if profile:
                check_profile(profile)


def check_time(time: datetime) -> None:
    if time.tzinfo is None or not 1969 <= time.year < 3000:
        raise ValueError("a time is out of range, or lacks its zone")


def check_profile(profile: Profile) -> None:
    spans = profile.timeline or ()
    stacks = {each.frames for each in profile.stacks} | {each.frames for each in spans}
    if max(map(len, stacks), default=0) > STACK_DEPTH or set().union(*stacks).difference(range(len(profile.frames))):
        raise ValueError("a stack refers to a frame that is not there")
    for span in spans:
        if not (abs(span.start_s) < _LONGEST_S and 0 <= span.duration_s < _LONGEST_S):
            raise ValueError("a stack's time is out of range")
    for pct in (*profile.phases.values(), *[each.pct for each in profile.stacks]):
        if not 0 <= pct <= 101:
            raise ValueError("a share is out of range")
