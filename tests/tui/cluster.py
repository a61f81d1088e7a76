"""Rounds for the cluster screen, and the app on a feed that delivers only those that a test gives it."""

import asyncio
import contextlib
import functools
import queue
from collections import defaultdict
from datetime import timedelta

from msgspec.structs import replace

from mltop.feeds.demo.network import address_of
from mltop.model.profile import Op
from mltop.model.snapshot import Host, Remote, Snapshot, Source
from mltop.tui.app import MltopApp
from mltop.tui.inbox import Inbox
from mltop.tui.settings import Settings
from tests.cluster.simulated import reseat, rounds
from tests.outputs import made
from tests.tui.scripted import ScriptedFeed, User

REFUSED = "It refuses the login: Permission denied."


@functools.cache
def _played():
    return next(rounds(hosts=("usual", "troubled"), count=1))


def cluster(count=4, slow=1, names=None):
    """Hosts of 8 GPUs. The fourth rank of the `slow` one holds up the job."""
    snapshots = []
    for number, name in enumerate(names or (f"node{number + 1}" for number in range(count))):
        snapshot = reseat(_played()[number == slow], number, count)
        summary = f"Rank {8 * number + 3} on {name} holds up the job."
        findings = [replace(each, host=name, hosts=(name,), summary=summary) for each in snapshot.findings[:1]]
        snapshots.append(
            replace(
                snapshot,
                host=replace(snapshot.host, name=name),
                remote=Remote(round=1, host_count=count, addresses=(address_of(number),)),
                processes=tuple(replace(each, world_size=each.world_size and 8 * count) for each in snapshot.processes),
                findings=tuple(findings) * (number == slow),
            )
        )
    return tuple(snapshots)


def with_transport(snapshots, name, state, detail, age_s=None):
    """Without an age, that host has no figures."""

    def changed(each):
        transport = Source(name="transport", state=state, detail=detail, age_s=age_s)
        bare = Snapshot(time=each.time, interval_s=0, host=Host(name=name), remote=each.remote)
        return replace(bare if age_s is None else each, sources=(transport,))

    return tuple(changed(each) if each.host.name == name else each for each in snapshots)


def troubled():
    snapshots = with_transport(cluster(6), "node3", "failed", REFUSED)
    snapshots = with_transport(snapshots, "node4", "stalled", "It is slow: its figures are 7s old.", 7)
    return with_transport(snapshots, "node5", "ok", "Its login prints a banner.", 0)


def with_servers():
    """On CPUs: a chief, three workers, and two parameter servers that only wait."""

    def member(pid, role, number, phase, name, cpu_pct):
        op = Op(name=name, phase=phase, pct=90, site="/job/train.py:20", source="rule")
        profile = replace(made.rank(0).profile, phases={phase: 90, "other": 10}, ops=(op,))
        size = 2 if role == "ps" else 4
        place = {"job": "tf", "role": role, "rank": number, "world_size": size}
        return made.process(pid, command=("python", "train.py"), cpu_pct=cpu_pct, profile=profile, **place)

    places = [("chief", 0), ("worker", 1), ("worker", 2), ("worker", 3), ("ps", 0), ("ps", 1)]
    members = [
        member(100 + at, role, number, *(("idle", "Server.join", 4) if role == "ps" else ("compute", "step", 390)))
        for at, (role, number) in enumerate(places)
    ]
    return tuple(
        made.snapshot(host=Host(name=f"cpu{at}"), remote=Remote(round=1, host_count=2), processes=tuple(members[at::2]))
        for at in range(2)
    )


def later(snapshots, seconds):
    return tuple(replace(each, time=each.time + timedelta(seconds=seconds)) for each in snapshots)


class ScriptedCluster:
    def __init__(self):
        self.waiting = queue.SimpleQueue()
        self.hosts = defaultdict(lambda: ScriptedFeed(()))
        self.looked_at = None

    async def rounds(self):
        """None ends them."""
        while True:
            while not self.waiting.empty():
                if (snapshots := self.waiting.get()) is None:
                    return
                yield snapshots
            await asyncio.sleep(0.01)

    def commands(self, host):
        return self.hosts[host]

    def look_at(self, host):
        self.looked_at = host


class Operator(User):
    async def deliver(self, text, *rounds):
        for snapshots in rounds:
            self.feed.waiting.put(snapshots)
        await self.see(text)

    def panel(self, title):
        top = self.place(title)[1]
        bottom = next(y for y, line in enumerate(self.lines) if y > top and line.startswith("╰"))
        return [line[2:-2].rstrip() for line in self.lines[top + 1 : bottom]]


@contextlib.asynccontextmanager
async def operating(snapshots, width=80, height=24, **settings):
    feed = ScriptedCluster()
    with contextlib.closing(Inbox(feed, summarize=True)) as inbox:
        async with MltopApp(feed, inbox, Settings(remote=True, **settings)).run_test(size=(width, height)) as pilot:
            user = Operator(pilot, feed)
            await user.deliver("4 Hosts", snapshots)
            yield user
