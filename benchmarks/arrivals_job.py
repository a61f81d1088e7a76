"""A DDP rank for benchmarks.arrivals. It trains as each line on stdin says, and then dumps its flight recorder."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

RANK, BACKEND = int(os.environ["RANK"]), sys.argv[1]
DEVICE = torch.device("cuda", RANK) if BACKEND == "nccl" else torch.device("cpu")


def train(model, steps, syncs, before_s, within_s, folder):
    """Each figure is a list, by rank. `before_s` is spent before the forward pass, and `within_s` after it."""
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for _ in range(steps):
        time.sleep(before_s[RANK])
        loss = model(torch.ones(8, 64, device=DEVICE)).mean()
        time.sleep(within_s[RANK])
        loss.backward()
        optimizer.step()
        if syncs[RANK]:
            loss.item()
    loss.item()
    time.sleep(0.3)  # for the watchdog
    dump = c10d._dump_nccl_trace if BACKEND == "nccl" else c10d._dump_fr_trace
    Path(folder, str(RANK)).write_bytes(dump())


if __name__ == "__main__":
    if BACKEND == "nccl":
        torch.cuda.set_device(RANK)
    dist.init_process_group(BACKEND)
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))).to(DEVICE)
    ddp = torch.nn.parallel.DistributedDataParallel(layers)
    print(flush=True)
    for line in sys.stdin:
        train(ddp, **json.loads(line))
        print(flush=True)
