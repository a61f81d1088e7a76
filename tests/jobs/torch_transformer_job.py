"""A hand-written language model's loop: its own batches, AMP, recomputation, evaluation and checkpoints."""

import argparse
import itertools

import torch
import torch.nn.functional as F
from timers import Timers
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, HEADS, LENGTH, BATCH = 2048, 192, 4, 128, 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.before_attention(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)  # mark: attention
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.before_mlp(x))))


class Model(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.recompute = recompute
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
        return self.head(x)


def get_batch(corpus):
    starts = torch.randperm(len(corpus) - LENGTH - 1)[:BATCH]
    rows = torch.stack([corpus[start : start + LENGTH + 1] for start in starts])
    return rows[:, :-1], rows[:, 1:]


@torch.no_grad()
def estimate_loss(model, corpus):
    batches = [get_batch(corpus) for _ in range(2)]
    return sum(F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()) for inputs, targets in batches)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("timers")
    # Off by default: a CPU without bfloat16 instructions takes many times as long.
    parser.add_argument("--autocast", action="store_true")
    options = parser.parse_args()

    torch.set_num_threads(1)
    corpus = torch.randint(VOCABULARY, (500_000,))
    model = Model(recompute=True)
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu")
    timed = Timers(options.timers)
    for step in itertools.count(1):
        with timed("data"):
            inputs, targets = get_batch(corpus)
        with timed("forward"), torch.autocast("cpu", enabled=options.autocast):
            loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        with timed("backward"):
            scaler.scale(loss).backward()
        with timed("optimizer"):
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        if step % 5 == 0:
            with timed("evaluation"):
                estimate_loss(model, corpus)
            with timed("checkpoint"):
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{options.timers}.pt")
        timed.end_step()


if __name__ == "__main__":
    main()
