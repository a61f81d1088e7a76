"""One rank of a DDP job under srun. The last rank has the fault that the file in its argument names."""

import contextlib
import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

FAULT = Path(sys.argv[1])
RANK, SIZE = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])


def hold_sockets():
    """gloo ends a job when a peer's connection closes. NCCL's ranks wait on, and so do these while it stays open."""
    sockets = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                sockets.append(descriptor)
    subprocess.Popen(["sleep", "infinity"], pass_fds=sockets, start_new_session=True)


def load():
    fault = FAULT.read_text() if RANK == SIZE - 1 else ""
    if fault == "slow":
        time.sleep(0.4)  # mark: slow
    elif fault == "hang":
        print("hanging", flush=True)
        time.sleep(3600)  # mark: hang
    return torch.rand(64, 256)


torch.set_num_threads(1)
dist.init_process_group("gloo", rank=RANK, world_size=SIZE)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
if RANK == SIZE - 1:
    hold_sockets()
while True:
    model(load()).sum().backward()
    optimizer.step()
    if RANK == 0:
        print("step", flush=True)
