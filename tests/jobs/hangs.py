"""One rank of a job that trains, and then hangs: `hangs.py BACKEND WAY KIND ODD_RANK FOLDER`.

It prints a line after its first steps. Once FOLDER holds a file `fault`, the odd rank does what KIND says, and writes
`planted.json`: the time, and the number of its next collective in each group. Once it holds `dump`, each rank writes
its flight recorder there. tests/hangs/cases.py lists the ways and kinds.
"""

import datetime
import itertools
import json
import os
import pickle
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

BACKEND, WAY, KIND, ODD_RANK, FOLDER = *sys.argv[1:4], int(sys.argv[4]), Path(sys.argv[5])
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = "cuda" if BACKEND == "nccl" else "cpu"
WIDTH, BATCH, FIRST_STEPS, BARRIER_EVERY = 64, 8, 8, 5
NEIGHBOUR = (ODD_RANK + 1) % WORLD_SIZE


def recorder():
    return getattr(torch._C._distributed_c10d, "_dump_nccl_trace" if BACKEND == "nccl" else "_dump_fr_trace")()


def publish(name, content):
    (FOLDER / f".{name}").write_bytes(content)
    (FOLDER / f".{name}").rename(FOLDER / name)


def dump_on_request():
    while not (FOLDER / "dump").exists():
        time.sleep(0.25)
    publish(f"comm_lib_trace_rank_{RANK}", recorder())


def strikes(*kinds):
    """Whether this rank now has one of these faults. It has it only once."""
    if KIND not in kinds or RANK != ODD_RANK or not (FOLDER / "fault").exists() or (FOLDER / "planted.json").exists():
        return False
    entries = pickle.loads(recorder())["entries"]
    numbers = {each["process_group"][0]: each["collective_seq_id"] + 1 for each in entries if not each["is_p2p"]}
    publish("planted.json", json.dumps({"at": time.time(), "numbers": numbers}).encode())
    if "TIMEOUT_S" in os.environ:  # only now, or a busy machine could set it off. The others dump when this rank does.
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=float(os.environ["TIMEOUT_S"])))
    return True


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        for step in itertools.count():
            if step == FIRST_STEPS:
                print(flush=True)
            if strikes("stuck-loader"):
                threading.Event().wait()  # mark: stuck-loader
            if strikes("left-to-barrier", "left-to-destroy", "left-to-code"):
                return
            yield torch.ones(BATCH, WIDTH)


class Block(nn.Module):
    def __init__(self, inner=2 * WIDTH):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)

    def forward(self, features):
        return self.down(nn.functional.gelu(self.up(features)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapter, self.blocks = Block(WIDTH // 2), nn.ModuleList([Block(), Block()])

    def forward(self, features):
        if not strikes("skipped-module"):
            features = self.adapter(features)
        for block in self.blocks[strikes("skipped-like-module") :]:
            features = block(features)  # mark: skipped-module
        return features.square().mean()


def parallelize():
    """Returns the parameters, a function that runs forward and backward, and two groups that the rank is in."""
    if WAY == "pipeline":
        return *pipeline(), (dist.group.WORLD, dist.new_group())
    model = Model().to(DEVICE)
    blocks = model.adapter, *model.blocks
    if WAY.endswith("-tp"):
        mesh = dist.init_device_mesh(DEVICE, (WORLD_SIZE // 2, 2), mesh_dim_names=("dp", "tp"))
        for block in blocks:
            parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        data_mesh, groups = mesh["dp"], (mesh.get_group("dp"), mesh.get_group("tp"))
    else:
        data_mesh, groups = dist.init_device_mesh(DEVICE, (WORLD_SIZE,)), (dist.group.WORLD, dist.new_group())
    if WAY.startswith("ddp"):
        model = nn.parallel.DistributedDataParallel(model, device_mesh=data_mesh if WAY == "ddp-tp" else None)
    else:
        for module in *blocks, model:
            fully_shard(module, mesh=data_mesh)

    def forward_backward(features):
        loss = model(features)
        loss.backward()  # mark: backward

    return model.parameters(), forward_backward, groups


def pipeline():
    depth = 4 if KIND == "uneven-stages" and RANK == ODD_RANK else 1
    layers = nn.Sequential(*(Block() for _ in range(depth))).to(DEVICE)
    # Given no shapes, the stages would exchange them as Python objects, which takes kernels that compute.
    example = torch.empty(2, WIDTH, device=DEVICE, requires_grad=True)
    shapes = dict.fromkeys(("input_args", "output_args", "input_grads", "output_grads"), (example,))
    stage = PipelineStage(layers, RANK, WORLD_SIZE, example.device, **shapes)
    stage._warmup_backward_result = lambda received_result: torch.ones(1)  # their vote for that computes too
    schedule = Schedule1F1B(stage, n_microbatches=BATCH // 2, loss_fn=nn.functional.mse_loss)

    def forward_backward(features):
        schedule.step(features.requires_grad_()) if RANK == 0 else schedule.step(target=features, losses=[])

    return layers.parameters(), forward_backward


def share_metrics(group):
    count, dtype = 5 if strikes("size") else 4, torch.float16 if strikes("dtype") else torch.float32
    metrics = torch.ones(count, dtype=dtype, device=DEVICE)
    if strikes("other-collective"):
        dist.broadcast(metrics, group=group, group_src=0)  # mark: other-collective
    else:
        dist.all_reduce(metrics, group=group)  # mark: metrics


def share_in_two_groups(groups):
    for group in reversed(groups) if strikes("order") else groups:
        dist.all_reduce(torch.ones(2, device=DEVICE), group=group)  # mark: order


def pass_to_neighbour():
    message = torch.ones(6, device=DEVICE)
    if RANK == ODD_RANK and KIND == "extra-send":
        for _ in range(1 + strikes("extra-send")):
            dist.send(message, NEIGHBOUR)  # mark: extra-send
    elif RANK == NEIGHBOUR:
        dist.recv(message, ODD_RANK) if KIND == "extra-send" else dist.send(message, ODD_RANK)  # mark: neighbour
    elif RANK == ODD_RANK and not strikes("skipped-recv"):
        dist.recv(message, NEIGHBOUR)


def evaluate():
    model = Model().to(DEVICE).eval()
    with torch.no_grad():
        while True:
            model(torch.ones(BATCH, WIDTH, device=DEVICE)).item()  # mark: evaluate


def train():
    parameters, forward_backward, groups = parallelize()
    for group in dist.group.WORLD, *groups:
        dist.barrier(group)  # or a group's first use would wait for its communicator, and leave no entry
    optimizer = torch.optim.SGD(parameters, lr=0, foreach=False)
    for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), batch_size=None)):
        if strikes("sleep"):
            time.sleep(3600)  # mark: sleep
        if strikes("extra-collective", "extra-in-subgroup"):
            group = groups[1] if KIND == "extra-in-subgroup" else None
            dist.all_reduce(torch.ones(1, device=DEVICE), group=group)  # mark: extra-collective
        forward_backward(batch.to(DEVICE, non_blocking=True))
        optimizer.step()
        optimizer.zero_grad()
        if KIND in ("size", "dtype", "other-collective"):
            share_metrics(groups[0])
        if KIND == "order":
            share_in_two_groups((dist.group.WORLD, groups[1]))  # a mesh's own two groups share only one rank
        if KIND in ("extra-send", "skipped-recv"):
            pass_to_neighbour()
        if step % BARRIER_EVERY == 0:
            if strikes("evaluation", "evaluation-barrier"):
                evaluate()
            if KIND == "evaluation-barrier":
                dist.barrier()
        torch.ones((), device=DEVICE).item()  # mark: item
        if DEVICE == "cpu":
            time.sleep(0.05)  # leaves the cores to mltop


def main():
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(BACKEND, timeout=datetime.timedelta(minutes=10))
    threading.Thread(target=dump_on_request, daemon=True).start()
    train()
    if KIND == "left-to-barrier":
        dist.barrier()  # mark: left-to-barrier
    if KIND == "left-to-destroy":
        dist.destroy_process_group()
    time.sleep(3600)  # mark: left-to-code


main()
