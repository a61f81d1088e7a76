"""Cuts a snapshot down to what the cluster screen, the metrics and the findings across hosts need."""

from msgspec.structs import replace

from mltop.model.process import Process
from mltop.model.profile import Op
from mltop.model.snapshot import Snapshot

_FEWEST_OPS, _MOST_OPS, _SMALLEST_PCT = 3, 12, 3
_PEERS = 8


def summarize(snapshot: Snapshot) -> Snapshot:
    links = (replace(each, errors=None, error_growth=None, users=None) for each in snapshot.links if each.counted)
    return replace(snapshot, processes=tuple(map(_summarize, snapshot.processes)), links=tuple(links))


def _largest(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    return (*ops[:_FEWEST_OPS], *(op for op in ops[_FEWEST_OPS:_MOST_OPS] if op.pct >= _SMALLEST_PCT))


def _summarize(process: Process) -> Process:
    profile = process.profile and replace(
        process.profile, ops=_largest(process.profile.ops), frames=(), stacks=(), threads=(), timeline=None
    )
    peers = process.tcp_peers and tuple(each for each in process.tcp_peers if not each.local)[:_PEERS]
    dropped = dict.fromkeys(("threads", "nccl", "native")) | {"workers": (), "last_collectives": ()}
    if process.rank:  # the first rank's groups show the layout of the whole job
        dropped["groups"] = None
    return replace(process, profile=profile, tcp_peers=peers, **dropped)
