"""Tells from its source if a stuck thread is in a training loop. The job may have hung before mltop started."""

import re
from collections.abc import Iterator, Sequence

from mltop.analysis.profile.attribution import Attribution, Attributor
from mltop.analysis.profile.ruleset import matches_function_name
from mltop.model.readings import Frame, SourceLines, Span, loop_around
from mltop.model.source_code import without_comment

# A line that polls, and the one that it sleeps on.
_MAX_STACKS = 3


def wanted_loops(spans: Sequence[Span], attributor: Attributor) -> Iterator[Frame]:
    """Yield the loops whose source `is_in_training` needs, if the thread's stack hardly changes."""
    if len({span.stack for span in spans}) <= _MAX_STACKS:
        yield from (loop_around(frame) for span in spans for frame in _user_frames(span.stack, attributor))


def is_in_training(stack: Sequence[Frame], found: Attribution, lines: SourceLines, attributor: Attributor) -> bool:
    if found.phase == "idle" and not found.guessed:
        return False
    texts = (
        without_comment(line)
        for frame in _user_frames(stack, attributor)
        for line in (frame.name, lines.get(frame, ""), *lines.get(loop_around(frame), "").splitlines())
    )
    words = {word for text in texts for word in re.findall(r"\w+", text)}
    return any(matches_function_name(attributor.ruleset.training_words, word) for word in words)


def _user_frames(stack: Sequence[Frame], attributor: Attributor) -> Iterator[Frame]:
    return (frame for frame in stack if not attributor.origins.is_library(frame.file))
