"""A training loop under torch.compile. It needs a C++ compiler."""

import os
import sys

import torch
import torch.nn.functional as F
from timers import Timers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH, BATCH = 512, 1024


def main():
    # One compiler at a time, and no pool of processes for it.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)
    model = torch.compile(nn.Sequential(nn.Linear(WIDTH, 6 * WIDTH), nn.GELU(), nn.Linear(6 * WIDTH, WIDTH)))
    optimizer = torch.optim.AdamW(model.parameters())
    samples = TensorDataset(torch.randn(16 * BATCH, WIDTH), torch.randint(WIDTH, (16 * BATCH,)))
    loader = DataLoader(samples, batch_size=BATCH, shuffle=True)
    timed = Timers(sys.argv[1])
    while True:
        timed.switch("data")
        for inputs, labels in loader:
            with timed("forward"):
                loss = F.cross_entropy(model(inputs), labels)  # mark: forward
            with timed("backward"):
                loss.backward()  # mark: backward
            with timed("optimizer"):
                optimizer.step()
                optimizer.zero_grad()
            timed.end_step()


if __name__ == "__main__":
    main()
