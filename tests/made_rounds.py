"""Small rounds, made to order. As on real nodes, every host has the same PIDs."""

from datetime import timedelta

from msgspec.structs import replace

from mltop.model.finding import Finding, Unchecked
from mltop.model.profile import StackFrame, TimedStack
from mltop.model.snapshot import Host, Remote, Source
from mltop.recording.account.account import Account
from tests.outputs import made

HOSTS = ("n1", "n2", "n3")
DOWN = "It is down. (Connection refused)"


def at(second):
    return made.NOW + timedelta(seconds=second)


def node(name, second, rank, phase="forward", util=100, **fields):
    """With one rank, which has spent the last second in a file that is named after the host."""
    frame = StackFrame(name="step", file=f"{name}.py", line=second + 1, library=False)
    span = TimedStack(thread="MainThread", start_s=-1, duration_s=1, frames=(0,), phase=phase, op=f"{phase} op")
    process = made.rank(0, profile_state="ok", rss_bytes=2**30, world_size=3)
    profile = replace(process.profile, frames=(frame,), timeline=(span,))
    return made.snapshot(
        time=at(second),
        host=Host(name=name, cpu_pct=50),
        gpus=(made.gpu(0, util_pct=util, power_w=360),),
        processes=(replace(process, rank=rank, profile=profile, **fields),),
        sources=(Source(name="transport", state="ok"),),
    )


def late(snapshot):
    """Its figures are those of an earlier round."""
    transport = Source(name="transport", state="stalled", detail="It is slow: its figures are 1s old.")
    return replace(snapshot, interval_s=0, findings=(), sources=(Source(name="nvml", state="ok"), transport))


def down(snapshot):
    transport, gap = Source(name="transport", state="failed", detail=DOWN), Unchecked("stalled", DOWN)
    host = Host(name=snapshot.host.name)
    return made.snapshot(time=snapshot.time, interval_s=0, host=host, sources=(transport,), unchecked=(gap,))


def with_finding(snapshot, kind="straggler", severity="warning", since=0, **fields):
    host = snapshot.host.name
    key = kind if fields.get("hosts") else f"{kind}@{host}"
    words = {"summary": f"It is {kind}.", "advice": ""}
    finding = Finding(id=key, kind=kind, severity=severity, since=at(since), host=host, **words, **fields)
    return replace(snapshot, findings=(*snapshot.findings, finding))


def rounds(count, hosts=HOSTS, **changes):
    """A change is named after its host, and is a function of the snapshot and the second."""

    def seated(rank, name, second):
        snapshot = changes.get(name, lambda each, _: each)(node(name, second, rank), second)
        return replace(snapshot, remote=Remote(round=second + 1, host_count=len(hosts)))

    return [tuple(seated(*each, second) for each in enumerate(hosts)) for second in range(count)]


def account(written):
    whole = Account(written[0])
    for snapshots in written[1:]:
        whole.add(snapshots)
    return whole


def during(seconds, change):
    return lambda snapshot, second: change(snapshot) if second in seconds else snapshot
