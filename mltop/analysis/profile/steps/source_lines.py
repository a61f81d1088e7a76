"""Tells from the source around a line how often it runs. Lines come without their indentation."""

import re
from collections.abc import Iterator

from mltop.model.readings import Frame, SourceLines

CONDITION_LINES = 4
FUNCTION_LINES = 60
_EVERY_NTH = re.compile(r"(?:el)?if\b[^#'\"]*(?:%|_every|every_|_interval|_freq)")
_BRANCH_ENDS = re.compile(r"(?:for|while|def)\b|$")
_LOOP = re.compile(r"(?:async )?(?:for|while)\b|.*\bfor\b.*\bin\b")
_OWN_CALL = re.compile(r"\bself\.[\w.\[\]]+\(")


def lines_above(frame: Frame, count: int) -> Iterator[Frame]:
    """Yield the frame's own line, and then up to `count` lines above it."""
    return (frame._replace(line=line) for line in range(frame.line, max(frame.line - count - 1, 0), -1))


def is_occasional(frame: Frame, lines: SourceLines) -> bool:
    """Return True for a line under a condition such as `if step % 100 == 0`."""
    for above in lines_above(frame, CONDITION_LINES):
        text = lines.get(above, "")
        if _EVERY_NTH.match(text):
            return True
        if _BRANCH_ENDS.match(text):
            break
    return False


def runs_once(frame: Frame, lines: SourceLines) -> bool:
    """Return True if no loop starts above the line in its function, and False if the source cannot be read."""
    for above in lines_above(frame, FUNCTION_LINES):
        text = lines.get(above, "")
        if text.startswith("def "):
            return True
        if _LOOP.match(text):
            break
    return False


def calls_several_layers(frame: Frame, lines: SourceLines) -> bool:
    return len(_OWN_CALL.findall(lines.get(frame, ""))) > 1
