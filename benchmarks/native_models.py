"""The job for native_accuracy: trains, and after each line on stdin prints torch.profiler's self time by op."""

import json
import select
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn


def convnet():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    model = nn.Sequential(*block(3, 32), *block(32, 64), nn.Flatten(), nn.Linear(64 * 8 * 8, 10))
    return model, torch.rand(64, 3, 32, 32), torch.randint(10, (64,))


def transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, activation="gelu", batch_first=True)
    model = nn.Sequential(
        nn.Embedding(2000, 256), nn.TransformerEncoder(layer, 2), nn.Linear(256, 2000), nn.Flatten(0, 1)
    )
    tokens = torch.randint(2000, (8, 128))
    return model, tokens, tokens.flatten()


def self_times(step, duration_s):
    """In percent of the wall time, as mltop's shares are."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        start = time.monotonic()
        while (elapsed_s := time.monotonic() - start) < duration_s:
            step()
    return {
        event.key.removeprefix("aten::"): 100 * event.self_cpu_time_total / 1e6 / elapsed_s
        for event in profiler.key_averages()
        if event.key.startswith("aten::")
    }


def main():
    torch.set_num_threads(1)
    model, inputs, labels = {"convnet": convnet, "transformer": transformer}[sys.argv[1]]()
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    self_times(step, 1)
    print("ready", flush=True)
    while True:
        step()
        if select.select([sys.stdin], [], [], 0)[0]:
            if not (line := sys.stdin.readline()):
                return
            print(json.dumps(self_times(step, float(line))), flush=True)


if __name__ == "__main__":
    main()
