"""A gloo rank. After each line on stdin it runs that many steps at an even pace, and says when they are done."""

import sys
import time

import torch
import torch.distributed as dist

GRADIENT_BYTES = 4 * 2**20
STEP_S = 0.2


def pace(until):
    time.sleep(max(until - time.monotonic(), 0))


def main():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    model = torch.nn.Linear(1024, GRADIENT_BYTES // 4096, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    print(flush=True)
    for line in sys.stdin:
        start = time.monotonic()
        for step in range(int(line)):
            model(torch.ones(256, 1024)).sum().backward()
            dist.all_reduce(model.weight.grad)
            pace(start + (step + 0.5) * STEP_S)
            optimizer.step()
            optimizer.zero_grad()
            pace(start + (step + 1) * STEP_S)
        print(flush=True)


if __name__ == "__main__":
    main()
