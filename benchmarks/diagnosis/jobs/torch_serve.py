"""Holds a model on a GPU, and then decodes with it or waits in one of several ways."""

import asyncio
import code
import multiprocessing
import selectors
import sys

import torch
from torch import nn


@torch.no_grad()
def generate(model, tokens):
    state, text = torch.ones(1, 64, device="cuda"), []
    for _ in range(tokens):
        state = model(state)
        text.append(state.argmax().item())
    return text


def decode(model):
    while True:
        generate(model, 256)


def poll(model):
    """A server that spins for the sake of latency."""
    requests = selectors.DefaultSelector()
    requests.register(sys.stdin, selectors.EVENT_READ)
    while True:
        if requests.select(timeout=0):
            generate(model, int(input()))


def notebook(model):
    """A notebook's kernel waits for the next cell in an event loop."""
    loop = asyncio.new_event_loop()
    loop.add_reader(sys.stdin, lambda: exec(input(), {"model": model}))
    loop.run_forever()


def prompt(model):
    code.interact(local={"model": model})


def tokenize(texts):
    while True:
        texts.get().split()


def decode_with_worker(model):
    context = multiprocessing.get_context("fork")
    context.Process(target=tokenize, args=(context.Queue(),), daemon=True).start()
    decode(model)


def main():
    torch.set_num_threads(1)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))).cuda().eval()
    _cache = torch.empty(59 * 2**30, dtype=torch.uint8, device="cuda")
    generate(model, 2)
    print("loaded", flush=True)
    {way.__name__: way for way in (decode, poll, notebook, prompt, decode_with_worker)}[sys.argv[1]](model)


if __name__ == "__main__":
    main()
