"""Exercises CUDA and NCCL on two ranks, and writes what it saw to a JSON file."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])
CYCLES_PER_S = 1.98e9


def device_seconds(work):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(0.3 * CYCLES_PER_S))  # so that all of the work is queued before it starts
    dist.all_reduce(torch.ones(1, device="cuda"))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def timing():
    matrix, gradient = torch.ones(8, 8, device="cuda"), torch.ones(8, device="cuda")

    def in_turn():
        dist.all_reduce(gradient)
        matrix @ matrix

    def overlapped():
        reduction = dist.all_reduce(gradient, async_op=True)
        matrix @ matrix
        reduction.wait()

    in_turn()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        matrix @ matrix @ matrix
    ways = {"matmul": lambda: matrix @ matrix, "in_turn": in_turn, "overlapped": overlapped, "graph": graph.replay}
    return {name: device_seconds(work) for name, work in ways.items()}


def data():
    def own():
        return torch.tensor([RANK + 1, RANK + 11]).cuda()

    sent, gathered, received, alone = own(), torch.empty(4, dtype=torch.int64, device="cuda"), own(), own()
    dist.broadcast(sent, src=1)
    dist.all_gather_into_tensor(gathered, own())
    swap = [dist.P2POp(dist.isend, own(), 1 - RANK), dist.P2POp(dist.irecv, received, 1 - RANK)]
    for each in dist.batch_isend_irecv(swap):
        each.wait()
    group = dist.new_group([0])
    if RANK == 0:
        dist.all_reduce(alone, group=group)
    tensors = {"broadcast": sent, "gathered": gathered, "received": received, "alone": alone}
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def memory():
    held = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    try:
        torch.empty_like(held)
    except torch.OutOfMemoryError as error:
        return {"error": str(error)}
    return {}


torch.cuda.set_device(RANK)
dist.init_process_group("nccl", device_id=torch.device("cuda", RANK))
Path(f"rank{RANK}.json").write_text(json.dumps(timing() | data() | memory()))
print(flush=True)
input()
