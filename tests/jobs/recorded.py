"""A rank that calls many kinds of collectives, and then does what each line on stdin says.

It answers each line with PyTorch's own dump of its flight recorder, as JSON. The argument is the backend.
"""

import contextlib
import json
import pickle
import signal
import sys
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

NCCL = sys.argv[1] == "nccl"
HOOKED = torch.__version__ >= (2, 15)  # NCCL is recorded by a hook, and no longer by its backend
dist.init_process_group(sys.argv[1])
RANK, SIZE = dist.get_rank(), dist.get_world_size()
DEVICE = torch.device(f"cuda:{RANK}" if NCCL else "cpu")
WORKS = []
if NCCL:
    torch.cuda.set_device(DEVICE)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def exchange():
    return dist.batch_isend_irecv([dist.P2POp(call, ones(6), RANK ^ 1) for call in (dist.isend, dist.irecv)])


def mixed():
    dist.all_reduce(ones(3, 5))
    dist.all_reduce(ones(dtype=torch.int64))
    dist.broadcast(ones(2, 1, 2, 1, 2, 3, dtype=torch.bfloat16), 0)
    dist.all_gather([ones(4) for _ in range(SIZE)], ones(4))
    dist.all_gather_into_tensor(ones(SIZE * 7, dtype=torch.uint8), ones(7, dtype=torch.uint8))
    dist.barrier()
    (dist.recv if RANK % 2 else dist.send)(ones(9), RANK ^ 1)
    for work in exchange():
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


def only(rank):
    """One rank makes calls that end only once the other has made them too."""
    if int(rank) == RANK:
        WORKS.extend([dist.all_reduce(ones(13), async_op=True), *(exchange() if NCCL else ())])


def overdue():
    """Rank 0 makes a call that times out in a second, and stops until it gets SIGCONT."""
    group = dist.new_group()
    if RANK == 0:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=1)
        WORKS.append(group.allreduce([ones(17)], options))
        signal.raise_signal(signal.SIGSTOP)


def time_out():
    with contextlib.suppress(RuntimeError):
        WORKS[-1].wait()


def reset():
    c10d._reset_fr_trace("nccl2") if HOOKED else c10d._reset_fr_recording_nccl()


def trace():
    if NCCL and HOOKED:
        return c10d._dump_fr_trace(backend="nccl2")
    return c10d._dump_nccl_trace() if NCCL else c10d._dump_fr_trace()


def dump():
    pass


print(json.dumps({"release": [*map(int, torch.__version__.split(".")[:2])]}), flush=True)
for line in sys.stdin:
    name, *arguments = line.split()
    globals()[name](*arguments)
    print(json.dumps(pickle.loads(trace())), flush=True)
