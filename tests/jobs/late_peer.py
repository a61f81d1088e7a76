"""One rank of a DDP job in which rank 1 is late for every collective."""

import os
import sys
import time

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))


def step():
    loss = model(torch.rand(4, 8)).sum()
    time.sleep(0.1 * rank)
    loss.backward()  # mark: gradients
    time.sleep(0.1 * rank)
    dist.all_reduce(loss.detach())  # mark: loss


step()
print("ready", flush=True)
while True:
    step()
