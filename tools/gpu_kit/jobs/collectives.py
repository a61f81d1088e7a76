"""One NCCL rank that issues a few collectives, reports PyTorch's dump of them, and then idles."""

import os
import pickle
import tempfile
import time

import torch
import torch.distributed as dist
from reporting import report
from torch._C import _distributed_c10d as c10d

store = dist.FileStore(os.path.join(tempfile.mkdtemp(), "store"), 1)
dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=torch.device("cuda", 0))
dist.all_reduce(torch.ones(3, 5, device="cuda"))
dist.broadcast(torch.ones(7, device="cuda", dtype=torch.bfloat16), 0)
dist.all_reduce(torch.ones((), device="cuda", dtype=torch.int64))
torch.cuda.synchronize()
dump = c10d._dump_fr_trace(backend="nccl2") if torch.__version__ >= (2, 15) else c10d._dump_nccl_trace()
report(entries=pickle.loads(dump).get("entries", []), known=torch.__version__ >= (2, 8))
time.sleep(600)
