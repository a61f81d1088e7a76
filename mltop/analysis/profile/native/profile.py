"""Builds a Profile from a native recording."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from mltop.analysis.profile.attribution import Attribution, Attributor
from mltop.analysis.profile.autograd import Frames
from mltop.analysis.profile.breakdown import build_profile, find_working_thread
from mltop.analysis.profile.native.ops import refine
from mltop.analysis.profile.native.stacks import join_threads, python_frames
from mltop.analysis.profile.native.symbols import is_native
from mltop.analysis.profile.samples import TrailingSamples
from mltop.model.profile import Profile
from mltop.model.readings import Frame, SourceLines, StackWindow


def wanted_lines(window: StackWindow, attributor: Attributor) -> set[Frame]:
    return {frame for stack in python_stacks(window) for frame in attributor.wanted_lines(stack)}


def native_profile(
    window: StackWindow, attributor: Attributor, lines: SourceLines, loaded: Sequence[str]
) -> Profile | None:
    model_calls = {attributor.attribute(stack, lines, loaded).op for stack in python_stacks(window)}

    @functools.cache
    def attribute(stack: Frames) -> Attribution:
        python = python_frames(stack)
        line = lines.get(python[-1], "") if python else ""
        return refine(attributor.attribute(python, lines, loaded), stack, line, model_calls)

    samples = TrailingSamples(window.end - window.start, attributor.trim)
    samples.add(join_threads(window))
    thread = find_working_thread(samples, attribute)
    if thread is None:
        return None
    profile = build_profile(samples, thread, attribute, lines, attributor.origins, None, window.end)
    return replace(
        profile,
        # Samples are counted here, not weighted by random intervals, so the margin is the binomial one.
        margin_pct=round(100 * 1.96 * math.sqrt(0.25 / profile.samples), 1),
        frames=tuple(
            replace(each, library=True) if is_native(Frame(each.name, each.file, each.line)) else each
            for each in profile.frames
        ),
    )


def python_stacks(window: StackWindow) -> dict[Frames, float]:
    """Return the seconds in each stack, without its native frames."""
    seconds: defaultdict[Frames, float] = defaultdict(float)
    for span in (span for thread in window.threads for span in thread.spans):
        seconds[python_frames(span.stack)] += span.end - span.start
    return seconds
