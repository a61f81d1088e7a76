"""A rank that calls many kinds of collectives, and then does what each line on stdin says.

It answers each line with PyTorch's own dump of its flight recorder, as JSON. The argument is the backend.
"""

import json
import pickle
import sys
import threading

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

NCCL = sys.argv[1] == "nccl"
dist.init_process_group(sys.argv[1])
RANK, SIZE = dist.get_rank(), dist.get_world_size()
DEVICE = torch.device(f"cuda:{RANK}" if NCCL else "cpu")
if NCCL:
    torch.cuda.set_device(DEVICE)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def mixed():
    dist.all_reduce(ones(3, 5))
    dist.all_reduce(ones(dtype=torch.int64))
    dist.broadcast(ones(2, 1, 2, 1, 2, 3, dtype=torch.bfloat16), 0)
    dist.all_gather([ones(4) for _ in range(SIZE)], ones(4))
    dist.all_gather_into_tensor(ones(SIZE * 7, dtype=torch.uint8), ones(7, dtype=torch.uint8))
    dist.barrier()
    (dist.recv if RANK % 2 else dist.send)(ones(9), RANK ^ 1)
    batch = [dist.P2POp(call, ones(6), RANK ^ 1) for call in (dist.isend, dist.irecv)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    thread = threading.Thread(target=dist.all_reduce, args=(ones(11, dtype=torch.float16),))
    thread.start()
    thread.join()


def subgroups():
    for rank in range(SIZE):
        group = dist.new_group([rank], group_desc=f"only rank {rank}, with a long description")
        if rank == RANK:
            dist.all_reduce(ones(2), group=group)
    dist.all_reduce(ones(1), group=dist.new_group())


def many(count):
    for each in range(int(count)):
        dist.all_reduce(ones(1 + each % 7))


def alone():
    """Rank 0 calls a collective that ends only with `join`."""
    if RANK == 0:
        dist.all_reduce(ones(13), async_op=True)


def join():
    if RANK:
        dist.all_reduce(ones(13))


def reset():
    (c10d._reset_fr_recording_nccl if NCCL else c10d._reset_fr_trace)()


def dump():
    pass


print(flush=True)
for line in sys.stdin:
    name, *arguments = line.split()
    globals()[name](*arguments)
    print(json.dumps(pickle.loads((c10d._dump_nccl_trace if NCCL else c10d._dump_fr_trace)())), flush=True)
