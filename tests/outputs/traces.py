"""Reads a trace in Chrome's format as a viewer would."""

import io
import json
from collections import Counter, defaultdict

from mltop.outputs.export.trace import write_chrome
from mltop.outputs.export.tracks import WHOLE


def trace_of(snapshots, window=WHOLE):
    file = io.BytesIO()
    write_chrome(zip(snapshots), file.write, window)
    return json.loads(file.getvalue())["traceEvents"]


def assert_nested(events):
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append(event)
    assert tracks
    for track in tracks.values():
        ends = []
        for event in sorted(track, key=lambda event: (event["ts"], -event["dur"])):
            assert event["dur"] > 0
            ends = [end for end in ends if end > event["ts"]]
            assert all(event["ts"] + event["dur"] <= end for end in ends), event
            assert bool(ends) != event["cat"].startswith(("phase", "finding")), event
            ends.append(event["ts"] + event["dur"])


def phase_shares(events, pid, thread="MainThread"):
    names = (event for event in events if event["name"] == "thread_name" and event["pid"] == pid)
    (tid,) = (event["tid"] for event in names if event["args"]["name"].startswith(thread))
    spent = Counter()
    for event in events:
        if event.get("tid") == tid and event.get("cat", "").startswith("phase"):
            spent[event["name"]] += event["dur"]
    return Counter({phase: 100 * time / spent.total() for phase, time in spent.items()})
