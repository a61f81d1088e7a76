"""Snapshots whose every text and figure is meant to break a page."""

import re
from datetime import datetime

import msgspec
from msgspec.structs import replace

from mltop.model.snapshot import Snapshot
from tests.recordings import played

TEXT = "</script><img src=//x.test/a onerror=alert(1)>\"'><b id=evil>&amp;\\\n\x1b[2J\x00\u202e<!--"
_KEPT = re.compile(r"time|start_time|since|state|profile_state|role")


def with_text():
    """Phases and severities become unknown ones too."""
    return _changed(lambda key, value: TEXT + value if isinstance(value, str) and not _KEPT.fullmatch(key) else value)


def with_number(number):
    """Without the figures that a recording's reader checks."""
    checked = ("interval_s", "unseen_s", "start_s", "duration_s", "pct", "phases")
    return _changed(lambda key, value: number if isinstance(value, float) and key not in checked else value)


def _findings():
    return tuple(replace(each, hang=played("mismatch", 1)[0].findings[0].hang) for each in played()[1].findings)


def _changed(change):
    def walk(key, value):
        if isinstance(value, dict):
            named = key in ("phases", "errors")
            return {
                change("", name) if named else name: walk(key if named else name, each) for name, each in value.items()
            }
        if isinstance(value, list | tuple):
            return [walk(key, each) for each in value]
        return change(key, value)

    plain = msgspec.to_builtins((played()[0], replace(played()[1], findings=_findings())), builtin_types=[datetime])
    return msgspec.convert(walk("", plain), list[Snapshot])
