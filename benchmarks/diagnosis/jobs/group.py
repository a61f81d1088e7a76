"""Picks this rank's device and joins its process group."""

import os

import torch
import torch.distributed as dist


def join_group():
    """Returns the device. No process plays the ranks of other nodes, so the store does not wait for them."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if "SIMULATED_NODE" not in os.environ:
        if size > 1:
            dist.init_process_group("gloo")
        return torch.device("cpu")
    torch.cuda.set_device(rank)
    if size > 1:
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(*address, size, is_master=rank == 0, wait_for_workers=False)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=size)
    return torch.device("cuda", rank)
