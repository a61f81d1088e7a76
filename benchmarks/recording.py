"""The size of recordings, the time to open and seek in one of a week, and the memory that reading takes.

The GPUs are simulated throughout. It needs `make cuda`, and 3 GB in the temporary folder.
Run: python -m benchmarks.recording [day]
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import msgspec

from mltop.feeds.demo.feed import DemoFeed
from mltop.feeds.feed import FeedOptions
from mltop.recording.lines import with_checksum
from mltop.recording.reader import Recording
from mltop.recording.segment import Segment
from mltop.recording.summary import as_trailer
from mltop.recording.zstd import zstd
from tests.recordings import START, record
from tests.running import MLTOP, Programs
from tests.standin.cuda import SimulatedNode

DAY_S, HOUR_S, REAL_S, RANKS = 86_400, 3600, 120, 8
TRAINER = Path(__file__).with_name("diagnosis") / "jobs/torch_train.py"
READERS = (
    ("replay", "--json"),
    ("why",),
    *(("export", "--format", name, "-o", "-") for name in ("chrome", "speedscope", "csv", "html")),
)


def megabytes_a_day(folder: Path) -> str:
    recording = Recording(folder)
    return f"{sum(each.stat().st_size for each in folder.iterdir()) / len(recording) * DAY_S / 1e6:.0f} MB"


def record_demo(folder: Path) -> Path:
    feed = DemoFeed(FeedOptions(timeline=True), START)
    feed.warm_up()
    return record(folder, (feed.play(1) for _ in range(HOUR_S)))


def record_real_ranks(folder: Path) -> Path:
    """They sleep while they wait for their GPUs, so that two cores can run them."""
    with Programs() as programs, SimulatedNode(folder, RANKS, matmul=0.03) as node:
        options = "--workers", 2, "--layers", 12, "--width", 64, "--read-s", 0.1
        ranks = node.start(programs, TRAINER, *options, env={"SIMULATED_BLOCKING_SYNC": 1})
        pids = ",".join(map(str, ranks))
        arguments = "record", "-o", folder / "real", "--pid", pids, "--sysfs", node.sysfs, "--duration", str(REAL_S)
        subprocess.run([MLTOP, *arguments], env=os.environ | node.env, check=True)
    return folder / "real"


def stretch_to_a_week(hour: Path, week: Path) -> None:
    """The hour again and again, with later times."""
    week.mkdir()
    segments = [Segment(each) for each in sorted(hour.glob("*.zst"))]
    for position, segment in enumerate(segments):
        # Without its checksum, a line's sixth piece is the time.
        lines = [(b"{" + line.partition(b",")[2]).split(b'"', 6) for line in segment.lines()]
        times = [msgspec.json.decode(b'"%s"' % pieces[5], type=type(START)) for pieces in lines]
        for hours in range(7 * 24):
            shift = timedelta(hours=hours)
            for pieces, moment in zip(lines, times, strict=True):
                pieces[5] = msgspec.json.encode(moment + shift)[1:-1]
            data = zstd.compress(b"".join(with_checksum(b'"'.join(pieces)) + b"\n" for pieces in lines), 3)
            summary = msgspec.structs.replace(segment.summary, start=times[0] + shift, end=times[-1] + shift)
            number = hours * len(segments) + position + 1
            (week / f"{number:08}.jsonl.zst").write_bytes(data + as_trailer(summary, len(data)))


def run(*arguments: object) -> tuple[float, float]:
    """Its wall time, and its peak memory in MiB. Through a small parent, because a child inherits its parent's peak."""
    script = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
    script += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    began = time.monotonic()
    peak = subprocess.run(
        [sys.executable, "-c", script, MLTOP, *map(str, arguments)], check=True, stdout=subprocess.PIPE
    ).stdout
    return time.monotonic() - began, int(peak) / 1024


def time_week(week: Path) -> None:
    began = time.monotonic()
    recording = Recording(week)
    print(f"| Opening a week ({len(recording):,} snapshots) | {time.monotonic() - began:.2f} s |")
    seeks, chance = [], random.Random(1)
    for _ in range(30):
        began = time.monotonic()
        position = recording.position_at(recording.start + timedelta(seconds=chance.uniform(300, 6.9 * DAY_S)))
        assert len(list(recording.rounds(position - 120, position))) == 120
        seeks.append(time.monotonic() - began)
    print(f"| Seeking in it, with 120 snapshots for the graphs: the slowest of 30 | {max(seeks):.2f} s |")
    seconds = max(run("replay", week, "--json", "--since", at, "--until", at)[0] for at in ("599s", "4d599s"))
    print(f"| `mltop replay --json` for one snapshot of it, from start to exit | {seconds:.2f} s |")


def time_a_day() -> None:
    """Record ten minutes of the demo again and again, with later times, and then ask why."""
    feed = DemoFeed(FeedOptions(timeline=True), START)
    feed.warm_up()
    played = [feed.play(1) for _ in range(600)]
    day = (msgspec.structs.replace(played[n % 600], time=played[0].time + timedelta(seconds=n)) for n in range(DAY_S))
    with tempfile.TemporaryDirectory() as name:
        seconds, peak = run("why", record(Path(name) / "day", day))
    print(f"`mltop why` on a day of the demo's node: {seconds:.2f} s, {peak:.0f} MiB")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print("| Figure | Measured |\n|---|---|")
        real = megabytes_a_day(record_real_ranks(folder))
        print(f"| A day of {RANKS} real PyTorch ranks with 16 loader workers, from {REAL_S} s | {real} |")
        hour = record_demo(folder / "hour")
        print(f"| A day of the demo's node, from an hour | {megabytes_a_day(hour)} |")
        stretch_to_a_week(hour, folder / "week")
        time_week(folder / "week")
        print("\n| Command | Peak memory for 30 minutes | For 3 hours | Time for each hour |\n|---|---|---|---|")
        for command, *options in READERS:
            (_, short), (seconds, long) = (
                run(command, folder / "week", "--until", end, *options) for end in ("30m", "3h")
            )
            title = " ".join([command, *options[:2]])
            print(f"| `{title}` | {short:.0f} MiB | {long:.0f} MiB | {seconds / 3:.0f} s |", flush=True)


if __name__ == "__main__":
    time_a_day() if sys.argv[1:] == ["day"] else main()
