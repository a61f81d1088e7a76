"""Simulated ranks that issue collectives until they hang, and the flight recorders that this leaves."""

import functools
import random
from collections import Counter
from typing import NamedTuple

from mltop.analysis.collectives.kinds import name_op
from mltop.analysis.collectives.tracker import ProcessCollectives
from mltop.analysis.profile.origins import Origins
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.diagnosis.hangs.judge import judge_collectives
from mltop.model.flight_recorder import Entry, RecordedGroup, RecordedOp, RecorderReading
from mltop.model.readings import Frame
from tests.diagnosis.simulated import torch
from tests.outputs import made

STEPS = 6  # before the one with the fault
_name = functools.cache(functools.partial(name_op, origins=Origins(load_ruleset())))


class Call(NamedTuple):
    group: str  # "world", "dp", "tp" or "pp"
    name: str
    elements: int
    line: int | None  # None on autograd's thread
    inside: tuple = ()
    dtype: str = "float32"
    to: int = 0  # of a send or recv: 1 for the next stage, -1 for the previous


GRADIENTS = Call("dp", "all_reduce", 21312, None)
LOSS = Call("world", "all_reduce", 1, 50)
_FSDP = (torch("distributed/fsdp/_fully_shard/_fsdp_collectives.py", "foreach_all_gather"),)
_TENSOR = (torch("distributed/tensor/_redistribute.py", "redistribute"),)


def fsdp_layer(elements=4096):
    """Its call in the forward pass, and those in the backward pass."""
    gather = Call("dp", "_all_gather_base", elements, 20, _FSDP)
    return [gather], [gather._replace(line=None), Call("dp", "_reduce_scatter_base", 2 * elements, None, _FSDP)]


def tp_layer():
    return [Call("tp", "all_reduce", 512, 22)], [Call("tp", "all_reduce", 512, None, _TENSOR)]


def step_of(*layers, end=(LOSS,)):
    return [*(c for forward, _ in layers for c in forward), *(c for _, back in reversed(layers) for c in back), *end]


def pipeline(stages, per_stage=1):
    def step(rank):
        stage, hop = rank // per_stage, lambda name, to: [Call("pp", name, 128, 30, to=to)]
        first, last = stage == 0, stage == stages - 1
        forward = hop("recv", -1) * (not first) + hop("send", 1) * (not last)
        backward = hop("recv", 1) * (not last) + hop("send", -1) * (not first)
        return forward + backward + [GRADIENTS] * (per_stage > 1)

    return step


def random_hang(seed):
    """The kind of fault, its rank and the job, with 2 to 48 ranks. None if the job gets over it."""
    chance = random.Random(seed)
    tp, dp, pp = (chance.choice(sizes) for sizes in ([1, 1, 2, 4], [2, 2, 3, 4], [1, 1, 1, 2, 3]))
    sharded, layers = chance.random() < 0.5, []
    for _ in range(chance.randint(1, 6)):
        layers += [fsdp_layer(chance.choice([4096, 4096, 4096, 100]))] * sharded + [tp_layer()] * (tp > 1)
    common = step_of(
        *layers, end=[GRADIENTS] * (0 if sharded else chance.randint(1, 3)) + [LOSS] * chance.randint(0, 1)
    )

    def step(rank):
        return [each for each in pipeline(pp, tp * dp)(rank) if each.to] + common

    last = step(odd := chance.randrange(tp * dp * pp))
    at, group = chance.randrange(len(last)), chance.choice(["world", "dp", "tp"][: 2 + (tp > 1)])
    kind = chance.choice(["extra", "skip", "size", "swap", "absent"])
    last[at:] = {
        "extra": [Call(group, "all_reduce", chance.choice([1, 3, 512]), 37), *last[at:]],
        "skip": last[at + 1 :],
        "size": [last[at]._replace(elements=9), *last[at + 1 :]],
        "swap": [*last[at : at + 2][::-1], *last[at + 2 :]],
        "absent": [None],
    }[kind]
    job = Job(tp * dp * pp, step, {odd: last}, tp=tp, pp=pp, blocking=chance.random() < 0.3)
    return (kind, odd, job) if job.hangs else None


class Job:
    """`step(rank)` gives a rank's calls in a step, and `faults` those of some ranks in the last one.

    With `blocking`, a rank waits for each call, as on gloo. Otherwise it issues a whole step first, as on a GPU.
    """

    def __init__(self, size, step, faults=(), tp=1, pp=1, blocking=False, steps=STEPS, dead_at=None, gap_s=1e-4):
        self._gap_s = gap_s  # between two calls
        self.size, self.tp, self.pp, self._blocking = size, tp, pp, blocking
        self._calls, self._step_ends = [], []
        for rank in range(size):
            usual = step(rank) if callable(step) else step
            last = dict(faults).get(rank, usual)
            # After a list that ends with None, the rank issues nothing more.
            parts = [*[usual] * steps, *([last[:-1]] if last[-1:] == [None] else [last, usual, usual])]
            self._calls.append([call for part in parts for call in part])
            self._step_ends.append([sum(map(len, parts[: at + 1])) for at in range(len(parts))])
        self._done = [0] * size
        self._run(dead_at if dead_at is not None else 10**9)

    def members(self, rank, group):
        stage_size, tp = self.size // self.pp, self.tp
        stage = rank - rank % stage_size
        return {
            "world": range(self.size),
            "tp": range(rank - rank % tp, rank - rank % tp + tp),
            "dp": range(stage + rank % tp, stage + stage_size, tp),
            "pp": range(rank % stage_size, self.size, stage_size),
        }[self._alias(group)]

    def _alias(self, group):
        return "world" if group == "dp" and self.tp == self.pp == 1 else group

    def _head(self, rank):
        return self._calls[rank][self._done[rank]] if self._done[rank] < len(self._calls[rank]) else None

    def _run(self, dead_at):
        """End each call that all its ranks have next, until none can end."""
        ready = True
        while ready:
            heads = {}
            for rank in range(self.size):
                if (call := self._head(rank)) and self._done[rank] < dead_at:
                    peer = rank + call.to * (self.size // self.pp)
                    ranks = (min(rank, peer), max(rank, peer)) if call.to else self.members(rank, call.group)
                    what = (call.name == "send") == (call.to > 0) if call.to else call.name
                    heads.setdefault((self._alias(call.group), ranks, what, call.elements, call.dtype), []).append(rank)
            ready = [rank for key, ranks in heads.items() if len(ranks) == len(key[1]) for rank in ranks]
            for rank in ready:
                self._done[rank] += 1

    @property
    def hangs(self):
        return any(map(self._head, range(self.size)))

    def reading(self, rank, waited_s):
        done, numbers, groups, entries = self._done[rank], Counter(), {}, []
        issued = done + 1 if self._blocking else next((end for end in self._step_ends[rank] if end > done), done)
        for at, call in enumerate(self._calls[rank][:issued]):
            kind, members = self._alias(call.group), self.members(rank, call.group)
            name = "0" if kind == "world" else f"{kind}{members[0]}"
            if name not in groups:
                groups[name] = RecordedGroup(name, "default_pg" if name == "0" else f"mesh_{kind}", _listed(members))
            numbers[name, bool(call.to)] += 1
            op = _op(call, members.index(rank) if call.to else 0)
            time = (min(at, done) - done) * self._gap_s
            entries.append(Entry(at, name, numbers[name, bool(call.to)], bool(call.to), op, time, at >= done))
        return RecorderReading(backend="nccl", read_at=waited_s, groups=(*groups.values(),), entries=(*entries,))

    def process(self, rank, waited_s=8.03):
        logs = ProcessCollectives(_name)
        logs.add(self.reading(rank, waited_s))
        return logs.describe(made.process(100 + rank, rank=rank, world_size=self.size), {})

    def fields(self, rank, since=0):
        """Fields for a `Program` that has waited since that time."""
        at = functools.cache(lambda time: self.process(rank, max(time - since, 0) + 0.03))
        return {"groups": lambda time: at(time).groups, "last_collectives": lambda time: at(time).last_collectives}

    def finding(self, seen=None):
        return judge_collectives([self.process(rank) for rank in seen or range(self.size)], made.NOW, "node")


_listed = functools.cache(tuple)


@functools.cache
def _op(call, own):
    name = f"{call.name} {own}{'->' if call.name == 'send' else '<-'}{own + call.to}" if call.to else call.name
    stack = (*([Frame("main", "/job/train.py", call.line)] if call.line else []), *call.inside)
    thread = "python" if call.line else "pt_autograd_0"
    return RecordedOp(f"nccl:{name}", call.elements, call.elements, call.dtype, stack, thread)
