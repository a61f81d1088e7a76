"""Puts this process on its simulated GPU. See tests/standin/device/."""

import ctypes
import os

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


def attach():
    """Call it once the model is built, since from then on every op is a kernel."""
    host = ctypes.CDLL(os.environ["SIMULATED_HOST"])
    assert host.attach(os.fsencode(os.environ["SIMULATED_NODE"]), int(os.environ["RANK"])) == 0


def join_group():
    """Its collectives move no data, and return at once as NCCL's do."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
