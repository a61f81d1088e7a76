"""An ordinary PyTorch training loop that times its own phases. Under torchrun it trains with DDP."""

import argparse
import os
import time

import torch
import torch.nn.functional as F
from timers import Timers
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    def __init__(self, delay_s):
        self.delay_s = delay_s

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(self.delay_s)  # mark: storage
        return torch.rand(3, 32, 32), index % 10


class Convnet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 32, 3, padding=1)
        self.second = nn.Conv2d(32, 64, 3, padding=1)
        self.hidden = nn.Linear(64 * 8 * 8, 768)
        self.head = nn.Linear(768, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.first(x)), 2)
        x = self.second(x)  # mark: conv
        x = F.max_pool2d(F.relu(x), 2).flatten(1)
        x = self.hidden(x)  # mark: linear
        return self.head(F.relu(x))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("timers")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--delay", type=float, default=0.0004)
    options = parser.parse_args()

    torch.set_num_threads(1)
    model = Convnet()
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    batches = iter(DataLoader(Images(options.delay), batch_size=48, num_workers=options.workers))
    timed = Timers(options.timers + os.environ.get("RANK", ""))
    while True:
        with timed("data"):
            images, labels = next(batches)
        with timed("forward"):
            loss = F.cross_entropy(model(images), labels)
        with timed("backward"):
            loss.backward()  # mark: backward
        with timed("optimizer"):
            optimizer.step()
            optimizer.zero_grad()
        timed.end_step()


if __name__ == "__main__":
    main()
