"""A plain PyTorch loop for `benchmarks.steps`. It logs when each step ends.

Usage: step_job.py LOG DEVICE. On the CPU, each line on stdin says for how many seconds a step sleeps from then on.
"""

import sys
import threading
import time

import torch

TOTAL_STEPS = 10**7
sleep_s = 0.0


def follow_stdin() -> None:
    global sleep_s
    for line in sys.stdin:
        sleep_s = float(line)


def train(log_path: str, device: str) -> None:
    model, batch = torch.nn.Linear(8, 8, bias=False).to(device), torch.ones(4, 8, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    with open(log_path, "w", buffering=1) as log:
        for step in range(TOTAL_STEPS):
            loss = model(batch).sum()
            loss.backward()
            loss.item()
            time.sleep(sleep_s)
            optimizer.step()  # a step counts from its update on, so the log's line follows at once
            optimizer.zero_grad()
            print(time.time(), file=log)
            if step == 3:
                print("ready", flush=True)


if __name__ == "__main__":
    threading.Thread(target=follow_stdin, daemon=True).start()
    train(*sys.argv[1:])
