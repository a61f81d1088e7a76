"""Which of the flight recorder's times name a slow host, and which a slow GPU.

Two DDP ranks run on simulated GPUs, or on gloo. Rank 1 is the odd one. Each figure is a median over the steps, in ms,
and is positive where it points at rank 1. `truth` is how much longer rank 0's GPU spins in a step.
Run: python -m benchmarks.arrivals
"""

import json
import pickle
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec

from mltop.analysis.collectives.arrivals import sample_arrivals
from mltop.analysis.collectives.log import CollectiveLog
from mltop.collectors.flight_dumps.files import read_dump
from mltop.diagnosis.facts import GroupFacts, RankFacts
from mltop.diagnosis.job import Rank
from mltop.diagnosis.signals.late_arrivals import find_late_arrivals
from mltop.model.flight_recorder import Arrivals
from mltop.model.process_group import ProcessGroup
from tests.outputs import made
from tests.running import Programs
from tests.standin.cuda import SimulatedNode

JOB = Path(__file__).with_name("arrivals_job.py")
STEPS, COMPARED = 16, 11
FULL_MHZ = 1980
HOST = GroupFacts(ranks=(), watched_s=0, interval_s=0)


class Case(NamedTuple):
    name: str
    syncs: tuple[bool, bool] = (True, True)
    before_s: tuple[float, float] = (0, 0)
    within_s: tuple[float, float] = (0, 0)
    mhz: int = FULL_MHZ


NO_SYNC = False, False
SLOW_HOST = Case("slow host", before_s=(0, 0.3))
CASES = {
    "nccl": [
        Case("healthy"),
        Case("healthy, no sync", NO_SYNC),
        Case("only rank 1 syncs", (False, True)),
        Case("delay that the GPU's queue hides", within_s=(0, 0.06)),
        SLOW_HOST,
        Case("slow host, no sync", NO_SYNC, before_s=(0, 0.4)),
        Case("slow GPU", mhz=FULL_MHZ // 2),
        Case("slow GPU, no sync", NO_SYNC, mhz=FULL_MHZ // 2),
    ],
    "gloo": [Case("healthy", before_s=(0.1, 0.1)), SLOW_HOST],
}


class KeptPrograms(Programs):
    def __init__(self) -> None:
        super().__init__()
        self.ranks: list = []

    def start(self, *command, **options):
        self.ranks.append(super().start(*command, **options))
        return self.ranks[-1]


def later_ms(dumps: list[Path], field: str, to_ms: float) -> str:
    first, second = (pickle.loads(each.read_bytes())["entries"][-COMPARED:] for each in dumps)
    if not first[0].get(field):
        return "-"
    return str(round(to_ms * median(late[field] - early[field] for early, late in zip(first, second, strict=True))))


def verdict(dumps: list[Path], since: float) -> str:
    ranks, step_s = [], (time.time() - since) / STEPS
    for number, path in enumerate(dumps):
        reading = read_dump(path).reading
        log = CollectiveLog(reading.backend)
        log.add(reading)
        group = ProcessGroup(id="0", name="0", backend=reading.backend)
        arrivals = tuple(sample_arrivals([log], [group], log.read_at - since))
        facts = RankFacts(pid=number, step_s=step_s, arrivals=arrivals)
        ranks.append(Rank(made.snapshot(), made.process(number, rank=number), facts, HOST))
    late = find_late_arrivals(ranks).items()
    words = (f"rank {rank.process.rank}, {it.times} of {it.out_of}, by {1000 * it.by_s:.0f}" for rank, it in late)
    return "; ".join(words) or "nobody"


def measure(backend: str, folder: Path) -> None:
    with SimulatedNode(folder, 2, matmul=0.02) as node, KeptPrograms() as programs:
        # Timing adds the start and the duration to each entry, and changes none of the other times.
        node.start(programs, JOB, backend, env={"SIMULATED_BLOCKING_SYNC": 1, "TORCH_NCCL_ENABLE_TIMING": 1})
        for case in CASES[backend]:
            node.set_clock(1, case.mhz)
            since, before = time.time(), [node.spent(gpu)["waiting"] for gpu in (0, 1)]
            order = {"syncs": case.syncs, "before_s": case.before_s, "within_s": case.within_s}
            for rank in programs.ranks:
                rank.stdin.write(json.dumps(order | {"steps": STEPS, "folder": str(folder)}).encode() + b"\n")
                rank.stdin.flush()
            assert all(rank.stdout.readline() for rank in programs.ranks), "a rank ended"
            spun = [node.spent(gpu)["waiting"] - before[gpu] for gpu in (0, 1)]
            dumps = [folder / str(rank) for rank in (0, 1)]
            row = (
                f"{backend}: {case.name}",
                str(round(1000 * (spun[0] - spun[1]) / STEPS)) if backend == "nccl" else "-",
                later_ms(dumps, "time_created_ns", 1e-6),
                later_ms(dumps, "time_discovered_completed_ns", 1e-6),
                later_ms(dumps, "duration_ms", -1),
                verdict(dumps, since),
            )
            print("|", " | ".join(row), "|", flush=True)


def time_many_ranks(count: int = 10_000, slow: int = 7777, width: int = 8) -> None:
    """Compare made-up samples of a mesh, in which the slow rank's tensor-parallel peers pass its delay on."""
    snapshot, ranks, numbers = made.snapshot(), [], tuple(range(0, 1200, 100))

    def sample(group: str, late: bool) -> Arrivals:
        return Arrivals(group, 10**6, 1.8e9 + 0.301 * late, numbers, tuple(8 * each for each in numbers), 2.5, False)

    for rank in range(count):
        tensor = sample(f"nccl:{rank // width + 9}:{rank // width * width}", rank == slow)
        data = sample(f"nccl:{rank % width + 1}:{rank % width}", rank // width == slow // width)
        ranks.append(Rank(snapshot, made.process(rank, rank=rank), RankFacts(pid=rank, arrivals=(tensor, data)), HOST))
    began = time.process_time()
    roots = [rank.process.rank for rank, it in find_late_arrivals(ranks).items() if not it.passed_on]
    took_s, size = time.process_time() - began, len(msgspec.json.encode(ranks[-1].facts.arrivals))
    print(f"{count} ranks in two groups each: {took_s:.2f} s of CPU, {size} bytes a rank, late: {roots}\n")


if __name__ == "__main__":
    time_many_ranks()
    print("| Case | Truth | Issued later | Ended later | Shorter, with timing | mltop: arrives last |")
    print("|---|---|---|---|---|---|")
    for each in CASES:
        with tempfile.TemporaryDirectory() as temporary:
            measure(each, Path(temporary))
