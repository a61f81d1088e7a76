"""Loops with known step times, sampled as py-spy does it: at random moments, with some stacks torn."""

import bisect
import itertools
import random
import statistics

from mltop.analysis.profile.profiles import Profiles
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.model.process import Process
from mltop.model.readings import Frame, Span, StackReading, StackWindow, ThreadTrace
from mltop.model.snapshot import Snapshot

FILE, TORCH = "/job/train.py", "/v/site-packages/torch"
KEY = (1, None)
SOURCE = {Frame("main", FILE, 17): "if step % 20 == 0:", Frame("main", FILE, 18): "print(loss)"}
CALL = Frame("Module._call_impl", f"{TORCH}/nn/modules/module.py", 1)
LOADER = Frame("_BaseDataLoaderIter.__next__", f"{TORCH}/utils/data/dataloader.py", 1)
BACKWARD = Frame("Tensor.backward", f"{TORCH}/_tensor.py", 1)
ADAM = Frame("Adam.step", f"{TORCH}/optim/adam.py", 1)
SAVE = Frame("save", f"{TORCH}/serialization.py", 1)
TORN = 0.01


def at(line, *inner):
    return (Frame("<module>", FILE, 99), Frame("main", FILE, line), *inner)


def layers(share, *outer, name="Net.forward"):
    return [(at(12, *outer, Frame(name, FILE, line)), share / 24) for _ in range(12) for line in (3, 4)]


def eager(number, data=0.05, forward=0.3, backward=0.55, update=0.1, sync=0.0):
    passes = [*layers(forward, CALL), (at(13, BACKWARD), backward)]
    return [(at(11, LOADER), data), *passes, (at(14, ADAM), update), (at(15), sync)]


# Each gives the stacks of step `number`, with their shares of a usual step.
LAYOUTS = {
    "eager": eager,
    "cuda": lambda number: eager(number, 0.01, 0.05, 0.08, 0.02, 0.84),
    "accumulating": lambda number: eager(number, backward=0.65, update=0.15 * (number % 4 == 3)),
    "bursty loader": lambda number: eager(number, data=0.05 + 2 * (number % 8 == 0)),
    "inference": lambda number: [(at(11, LOADER), 0.08), *layers(0.9, CALL), (at(15), 0.02)],
}


class Job:
    """`step` takes a step's number and the time, and gives its stacks with their seconds."""

    def __init__(self, step, seconds, seed=0):
        self.chance = random.Random(seed)
        self.ends, self.stacks, self.step_ends = [], [], []
        now = -self.chance.uniform(0, 7)
        for number in itertools.count():
            for stack, length in step(number, now, self.chance):
                self.ends.append(now := now + length)
                self.stacks.append(stack)
            self.step_ends.append(now)
            if now > seconds + 10:
                break

    def median_s(self, start, end):
        ends = self.step_ends[max(bisect.bisect(self.step_ends, start) - 1, 0) : bisect.bisect(self.step_ends, end) + 1]
        ends = ends[1:-1] if len(ends) > 4 else ends  # those at the edges were seen only in part
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))

    def window(self, start, end, rate_hz):
        seen, now = [], start
        while now < end or len(seen) < 2:
            stack = self.stacks[bisect.bisect(self.ends, now)]
            if self.chance.random() < TORN:
                stack = self.chance.choice([stack[1:], stack[:1] + stack[2:], stack[:2]])
            seen.append((now, stack))
            now += self.chance.expovariate(rate_hz)
        changes = [next(group) for _, group in itertools.groupby(seen, key=lambda each: each[1])]
        ends = [*(time for time, _ in changes[1:]), max(end, seen[-1][0] + 1e-3)]
        spans = tuple(Span(time, until, stack) for (time, stack), until in zip(changes, ends, strict=True))
        thread = ThreadTrace(id=0, name="MainThread", main=True, spans=spans)
        return StackWindow(process=KEY, start=start, end=ends[-1], samples=len(seen), errors=0, threads=(thread,))


def steady(layout, step_s, jitter=0.03):
    def step(number, now, chance):
        length = step_s * chance.lognormvariate(0, jitter)
        return [(stack, share * length) for stack, share in layout(number)]

    return step


def aperiodic(layout, step_s):
    """The loop's lines in their order, each for a random time."""

    def step(number, now, chance):
        scales = {line: chance.expovariate(1) for line in range(20)}
        length = step_s * chance.lognormvariate(0, 0.5)
        return [(stack, share * length * scales[stack[1].line]) for stack, share in layout(number)]

    return step


def changing(first, at_s, then):
    return lambda number, now, chance: (first if now < at_s else then)(number, now, chance)


def hung(stack):
    return lambda *_: [(stack, 1000)]


def watch(job, seconds, rate_hz, *, window_s=10, live=False):
    """The last profile, or with `live` one for each window."""
    profiles, found = Profiles(load_ruleset(), window_s), []
    snapshot = Snapshot(time=None, interval_s=1, host=None, processes=(Process(pid=1, start_time=None),))
    length_s = 1 if rate_hz > 20 else min(4, seconds)
    starts = range(0, seconds - length_s + 1, length_s)
    for start in starts:
        end = start + length_s
        # The next window takes over at a random moment before its first sample.
        window = job.window(start + job.chance.expovariate(rate_hz) % 0.9, end, rate_hz)
        profiles.add(StackReading((window,), {}))
        if live or start == starts[-1]:
            found.append(profiles.attach(snapshot, {KEY: SOURCE}, end).processes[0].profile)
    return found if live else found[-1]
