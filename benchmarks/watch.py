"""What `mltop watch` costs on a node of 8 ranks and 32 loader workers, and how fast the job goes with it and without.

The ranks are PyTorch's CUDA build, and the GPUs are simulated. They sleep while they wait, so that two cores can run
them. Run on a quiet machine, after `make cuda`: python -m benchmarks.watch [OPTION OF WATCH...]
With `--interval 1 --sample-budget 25`, it measures the full rate.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.pseudo_terminal import InTerminal
from benchmarks.recording import RANKS, TRAINER
from mltop.feeds.live.quiet import SETTLED_S
from tests.running import MLTOP, Programs
from tests.standin.cuda import SimulatedNode

WORKERS, MEASURE_S, TURNS = 4, 30, 3
WARM_UP_S = SETTLED_S + 45  # until steps have been timed, and the watch has gone quiet


def busy_share(node):
    """Return the share of the next MEASURE_S in which the GPUs compute, which is in proportion to the job's speed."""
    before, began = [node.spent(gpu)["matmul"] for gpu in range(RANKS)], time.monotonic()
    time.sleep(MEASURE_S)
    return statistics.mean(node.spent(gpu)["matmul"] - each for gpu, each in enumerate(before)) / (
        time.monotonic() - began
    )


def main(options):
    print("| CPU, % of a core | PSS, MiB | The job's speed, against the time before |\n|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name, SimulatedNode(Path(name), RANKS, matmul=0.03) as node:  # noqa: SIM117
        with Programs() as programs:
            job = "--workers", WORKERS, "--layers", 12, "--width", 64, "--read-s", 0.1
            pids = ",".join(map(str, node.start(programs, TRAINER, *job, env={"SIMULATED_BLOCKING_SYNC": 1})))
            for _ in range(TURNS):
                alone = busy_share(node)
                with InTerminal([MLTOP, "watch", "--pid", pids, "--sysfs", node.sysfs, *options], node.env) as watch:
                    time.sleep(WARM_UP_S)
                    before_s, watched = watch.cpu_s(), busy_share(node)
                    cpu_pct, mib = 100 * (watch.cpu_s() - before_s) / MEASURE_S, watch.pss_bytes() / 2**20
                print(f"| {cpu_pct:.1f} | {mib:.0f} | {100 * (watched / alone - 1):+.2f}% |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
