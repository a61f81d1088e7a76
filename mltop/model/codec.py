"""Snapshots to and from JSON."""

import re

import msgspec

from mltop.model.snapshot import Snapshot

# JSON lets DEL and the C1 controls through, and terminals obey them.
_RAW_CONTROL = re.compile(rb"\x7f|\xc2[\x80-\x9f]")


def encode(value: object) -> bytes:
    """One line of JSON, without its line end."""
    return _RAW_CONTROL.sub(lambda found: b"\\u%04x" % found[0][-1], msgspec.json.encode(value))


def decode(line: bytes | str) -> Snapshot:
    """Fields and values that this release does not know are accepted."""
    return msgspec.json.decode(line, type=Snapshot)
