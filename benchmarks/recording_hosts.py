"""What it costs to record, replay, export and serve many hosts. Each is the demo's node, at another point of its run.

Run: python -m benchmarks.recording_hosts [HOSTS]
"""

import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path

from msgspec.structs import replace

from benchmarks.recording import HOUR_S, READERS, run
from mltop.feeds.cluster.summary import summarize
from mltop.feeds.demo.feed import DemoFeed
from mltop.feeds.feed import FeedOptions
from mltop.feeds.replay.excerpt import Excerpt
from mltop.feeds.replay.player import Player
from mltop.model.snapshot import Remote, Round, Snapshot
from mltop.outputs.server.site import Site
from mltop.recording.reader import Recording
from mltop.recording.writer import Writer
from tests.recordings import START

ROUNDS, RANKS = 90, 8
_APART = 4  # rounds between two hosts' uses of one snapshot, which keeps it out of the compressor's window


def rounds_of(played: Sequence[Snapshot], count: int) -> Iterator[Round]:
    def seated(seat: int, number: int) -> Snapshot:
        snapshot, name = played[_APART * seat + number], f"node{seat + 1:03}"
        processes = (
            each if each.rank is None else replace(each, rank=RANKS * seat + each.rank, world_size=RANKS * count)
            for each in snapshot.processes
        )
        return replace(
            snapshot,
            time=played[0].time + timedelta(seconds=number),
            host=replace(snapshot.host, name=name),
            remote=Remote(round=number + 1, host_count=count),
            processes=tuple(processes),
            findings=tuple(replace(each, host=name) for each in snapshot.findings if not seat),
        )

    return (tuple(seated(seat, number) for seat in range(count)) for number in range(ROUNDS))


def cpu_s(work: Callable[..., object], *arguments: object) -> float:
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


def time_replay(folder: Path) -> None:
    player, chance = Player(Excerpt(Recording(folder), FeedOptions(timeline=True))), random.Random(1)
    player.set_paused(paused=True)

    def move(unit: str, amount: float) -> float:
        player.seek(unit, amount)
        return cpu_s(player.advance, 0)

    print(f"| A seek: the slowest of 10 | {max(move('share', chance.random()) for _ in range(10)):.2f} s |")
    move("share", 0.5)
    print(f"| A step forward, on average | {sum(move('snapshots', 1) for _ in range(10)) / 10:.2f} s |")
    move("share", 1)
    player.look_at("node001")
    seconds = cpu_s(player.advance, 10)
    print(f"| One host's history of {len(player.showing.history.snapshots)} snapshots | {seconds:.2f} s |")


def time_serving(rounds: Iterator[Round]) -> None:
    site = Site(1)
    seconds = sum(cpu_s(site.add, tuple(map(summarize, each))) for each in rounds) / ROUNDS
    print(f"| `serve`: a round into its account | {seconds:.2f} s |")
    for path in site.paths:
        print(f"| `serve`: `{path}` | {cpu_s(site.body, path):.2f} s, {len(site.body(path).plain) / 1e6:.1f} MB |")


def main(count: int = 128) -> None:
    feed = DemoFeed(FeedOptions(timeline=True), START)
    feed.warm_up()
    played = [feed.play(1) for _ in range(_APART * count + ROUNDS)]
    with tempfile.TemporaryDirectory() as name:
        writer = Writer(Path(name) / "run")
        seconds = sum(cpu_s(writer.add, each) for each in rounds_of(played, count)) / ROUNDS
        writer.close()
        print(f"| Figure, for {count} hosts | Measured |\n|---|---|")
        print(f"| Size for each host and hour | {writer.stored_bytes / count / ROUNDS * HOUR_S / 1e6:.1f} MB |")
        print(f"| Rounds in a segment | {ROUNDS / len(list(writer.folder.iterdir())):.0f} |")
        print(f"| Writing a round | {seconds:.2f} s |", flush=True)
        time_replay(writer.folder)
        time_serving(rounds_of(played, count))
        for command, *options in READERS:
            seconds, peak = run(command, writer.folder, *options)
            title = " ".join([command, *options[:2]])
            print(f"| `{title}` | {seconds / ROUNDS:.2f} s for each round, {peak:.0f} MiB |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
