"""Encodes records as JSON that is safe to print."""

import re

import msgspec

# JSON lets DEL and the C1 controls through, and terminals obey them.
_RAW_CONTROL = re.compile(rb"\x7f|\xc2[\x80-\x9f]")


def encode(value: object) -> bytes:
    """Return one line of JSON, without its line end."""
    return _RAW_CONTROL.sub(lambda found: b"\\u%04x" % found[0][-1], msgspec.json.encode(value))
