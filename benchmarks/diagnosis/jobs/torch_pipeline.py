"""Two pipeline stages that take turns at forward and backward, on gloo or on NCCL."""

import itertools

import torch
import torch.distributed as dist
from group import join_group
from torch import nn

DEVICE = join_group()
WIDTH, BATCH = (64, 4) if DEVICE.type == "cuda" else (512, 256)
MICROBATCHES = 16


def first_stage(stage, features):
    gradient, pending = torch.zeros(BATCH, WIDTH, device=DEVICE), None
    for _ in range(MICROBATCHES):
        activations = stage(features)
        dist.send(activations.detach(), dst=1)
        if pending is not None:
            dist.recv(gradient, src=1)
            pending.backward(gradient)
        pending = activations
    dist.recv(gradient, src=1)
    pending.backward(gradient)


def last_stage(stage, labels):
    previous = None
    for _ in range(MICROBATCHES):
        activations = torch.zeros(BATCH, WIDTH, device=DEVICE)
        dist.recv(activations, src=0)
        if previous is not None:
            dist.send(previous.grad, dst=0)
        loss = nn.functional.cross_entropy(stage(activations.requires_grad_()), labels)
        loss.backward()
        previous = activations
    dist.send(previous.grad, dst=0)
    return loss.item()


def main():
    torch.set_num_threads(1)
    rank = dist.get_rank()
    layers = 8 if rank else 7
    stage = nn.Sequential(*(each for _ in range(layers) for each in (nn.Linear(WIDTH, WIDTH), nn.GELU()))).to(DEVICE)
    optimizer = torch.optim.SGD(stage.parameters(), lr=1e-6)
    features, labels = torch.randn(BATCH, WIDTH).to(DEVICE), torch.randint(10, (BATCH,)).to(DEVICE)
    for step in itertools.count():
        if rank == 0:
            first_stage(stage, features)
        else:
            last_stage(stage, labels)
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            print("training", flush=True)


if __name__ == "__main__":
    main()
