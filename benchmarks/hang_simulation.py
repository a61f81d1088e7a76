"""How fast the hub judges a hang of 10,000 simulated ranks, and how often it names the right rank in random jobs.

The time is that of one round of the whole diagnosis. Run: python -m benchmarks.hang_simulation [FIRST_SEED]
"""

import statistics
import sys
import time
from collections import Counter

import msgspec
from msgspec.structs import replace

from mltop.diagnosis.engine import Diagnosis, Engine
from mltop.diagnosis.hangs.report import CallReport, pack_calls
from mltop.feeds.cluster.summary import summarize
from mltop.model.snapshot import Remote
from tests.diagnosis import simulated as sim
from tests.diagnosis.collectives import Call, Job, fsdp_layer, random_hang, step_of, tp_layer

RANKS, PER_HOST, ODD, SEEDS = 10_000, 8, 7777, 2000
STEP = step_of(*[fsdp_layer(), tp_layer()] * 3)
FAULTS = {
    "an extra collective": [*STEP[:2], Call("dp", "all_reduce", 1, 37), *STEP[2:]],
    "an absent rank": [*STEP[:3], None],
    "a skipped call": [*STEP[:3], *STEP[4:]],
    "another order": [STEP[-1], *STEP[:-1]],
}


def hosts_of(job):
    """Yield each host's snapshot, its facts, and the bytes that its collectives add to a message."""
    diagnosis = Diagnosis(10, stream=False, in_cluster=True)
    programs = [sim.Program(sim.only(sim.ITEM), sim.SPINNING)] * PER_HOST
    model = summarize(sim.why(*programs, diagnosis=diagnosis, world_size=RANKS))
    for host in range(RANKS // PER_HOST):
        ranks = [replace(each, rank=host * PER_HOST + each.rank) for each in model.processes]
        sent = msgspec.json.encode(pack_calls([replace(job.process(each.rank), pid=each.pid) for each in ranks]))
        group = replace(diagnosis.facts.groups[0], last_calls=msgspec.json.decode(sent, type=CallReport))
        remote = Remote(round=1, host_count=RANKS // PER_HOST, hostname=f"n{host}")
        snapshot = replace(model, host=replace(model.host, name=f"n{host}"), processes=tuple(ranks), remote=remote)
        yield snapshot, replace(diagnosis.facts, groups=(group,), candidates=()), len(sent)


def time_large_job(name, last):
    snapshots, facts, sizes = zip(*hosts_of(Job(RANKS, STEP, {ODD: last}, tp=PER_HOST, steps=3)), strict=True)
    times = []
    for _ in range(5):
        began = time.perf_counter()
        judged = Engine(10, stream=False).judge(snapshots, facts)
        times.append(time.perf_counter() - began)
    found = [(each.hang and each.hang.cause, each.ranks[:9]) for snapshot in judged for each in snapshot.findings]
    print(f"{name}: {statistics.median(times):.2f} s, {statistics.mean(sizes) / PER_HOST:.0f} bytes a rank, {found}")


def score(seeds):
    right, total = Counter(), Counter()
    for kind, odd, job in filter(None, map(random_hang, seeds)):
        right[kind] += job.finding().ranks == (odd,)
        total[kind] += 1
    print(", ".join(f"{kind} {right[kind]}/{total[kind]}" for kind in total), f"({right.total()}/{total.total()})")


if __name__ == "__main__":
    for each in FAULTS.items():
        time_large_job(*each)
    first = int(sys.argv[1]) if len(sys.argv) > 1 else 10**6
    score(range(first, first + SEEDS))
