"""Rounds of simulated nodes, made at once and without any process."""

from msgspec.structs import replace

from mltop.feeds.cluster.summary import summarize
from mltop.feeds.demo.feed import DemoFeed
from mltop.feeds.demo.network import address_of
from mltop.feeds.demo.script import RANKS, NodeRank
from mltop.feeds.feed import FeedOptions
from mltop.model.snapshot import Host, Remote, Snapshot, Source
from tests.outputs import made


def rounds(scene="straggler", hosts=("node1", "node2", "node3"), count=3, *, summary=False, down=()):
    """The second host has the trouble, and those in `down` cannot be reached."""
    feeds = [
        DemoFeed(FeedOptions(timeline=True), made.NOW, scene, NodeRank(number, len(hosts), 1))
        for number in range(len(hosts))
    ]
    for feed in feeds:
        feed.warm_up()
    for number in range(1, count + 1):
        snapshots = []
        for seat, (name, feed) in enumerate(zip(hosts, feeds, strict=True)):
            snapshot, remote = feed.play(1), Remote(round=number, host_count=len(hosts))
            if name in down:
                failed = Source(name="transport", state="failed", detail="It is down: Connection refused.")
                snapshots.append(
                    Snapshot(time=snapshot.time, interval_s=0, host=Host(name=name), remote=remote, sources=(failed,))
                )
                continue
            snapshots.append(
                replace(
                    summarize(snapshot) if summary else snapshot,
                    host=replace(snapshot.host, name=name),
                    remote=replace(remote, summary=summary, addresses=(address_of(seat),), clock_offset_s=0),
                    findings=tuple(replace(each, host=name, id=f"{each.id}@{name}") for each in snapshot.findings),
                    sources=(*snapshot.sources, Source(name="transport", state="ok", age_s=0)),
                )
            )
        yield tuple(snapshots)


def reseat(snapshot, number, count):
    """The same node, with the ranks of another and that one's neighbour."""
    neighbour = address_of((number + 1) % count)
    processes = (
        replace(
            each,
            rank=each.rank if each.rank is None else each.rank % RANKS + number * RANKS,
            tcp_peers=each.tcp_peers
            and tuple(peer if peer.local else replace(peer, address=neighbour) for peer in each.tcp_peers),
        )
        for each in snapshot.processes
    )
    return replace(snapshot, processes=tuple(processes))
