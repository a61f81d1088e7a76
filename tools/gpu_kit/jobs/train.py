"""A training loop that keeps the GPU busy. Its options plant faults, sized by the step time that it measures first.

A line that a finding should name ends in `# mark: NAME`.
"""

import argparse
import os
import tempfile
import time

import torch
import torch.distributed as dist
from reporting import device_seconds, report
from torch import nn

FEATURES = 16
# Longer than a case watches, and finite, so that the GPU comes free even if the driver cannot stop the kernel.
WAIT_S = 30
LEAK_S = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    add = parser.add_argument
    add("--width", type=int, default=4096)
    add("--layers", type=int, default=4)
    add("--batch", type=int, default=32768)
    add("--workers", type=int, default=0)
    add("--read-steps", type=float, default=0, help="the time to read a batch, in steps")
    add("--read-loss", choices=["never", "mean", "each"], default="mean", help="what a step brings to the host")
    add("--compile", action="store_true")
    add("--ragged", action="store_true", help="every batch has another size")
    add("--nccl", action="store_true", help="DDP with one rank")
    add("--wait", choices=["spin", "work"], help="queue a kernel that only spins, or as much real work")
    add("--hold", type=float, default=0, help="the share of the free memory to take")
    add("--leak", action="store_true", help="keep taking memory until there is none")
    return parser.parse_args()


class Batches(torch.utils.data.Dataset):
    def __init__(self, size: int, read_s: float, ragged: bool) -> None:
        self.features, self.read_s, self.ragged = torch.randn(size, FEATURES), read_s, ragged

    def __len__(self) -> int:
        return 10**7

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.read_s:
            time.sleep(self.read_s)  # mark: read
        return self.features[: len(self.features) - 8 * (index % 1000) * self.ragged]


def build_model(args: argparse.Namespace) -> nn.Module:
    blocks = [each for _ in range(args.layers) for each in (nn.Linear(args.width, args.width), nn.GELU())]
    model = nn.Sequential(nn.Linear(FEATURES, args.width), *blocks, nn.Linear(args.width, 8)).cuda()
    if args.nccl:
        store = dist.FileStore(os.path.join(tempfile.mkdtemp(), "store"), 1)
        dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=torch.device("cuda", 0))
        model = nn.parallel.DistributedDataParallel(model, device_ids=[0])
    if args.compile:
        torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = 10**4
        model = torch.compile(model, backend="aot_eager", dynamic=False)  # Inductor would need a C compiler
    return model


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> torch.Tensor:
    """Return each sample's loss."""
    with torch.autocast("cuda", torch.float16):
        outputs = model(batch)  # mark: forward
    losses = (outputs.float() - batch[:, :8]).square().mean(dim=1)
    losses.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return losses.detach()


def queue_long_wait(kind: str) -> None:
    if kind == "spin":
        cycles_per_s = 10**8 / device_seconds(lambda: torch.cuda._sleep(10**8), 1)
        torch.cuda._sleep(int(WAIT_S * cycles_per_s))
        return
    matrix = torch.randn(16384, 16384, device="cuda")
    product = torch.empty_like(matrix)
    for _ in range(int(WAIT_S / device_seconds(lambda: torch.mm(matrix, matrix, out=product), 1))):
        torch.mm(matrix, matrix, out=product)


def take_memory(size: float) -> torch.Tensor:
    return torch.empty(int(size), dtype=torch.uint8, device="cuda")


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(1)
    model = build_model(args)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    example = torch.randn(args.batch, FEATURES, device="cuda")
    train_step(model, optimizer, example)
    step_s = device_seconds(lambda: train_step(model, optimizer, example), 5)
    reads = int(3 * step_s / device_seconds(lambda: example[0, 0].item(), 100))  # as long as three steps
    free_bytes, _ = torch.cuda.mem_get_info()
    kept = [take_memory(args.hold * free_bytes)]
    batches = Batches(args.batch, args.read_steps * step_s, args.ragged)
    loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=args.workers, pin_memory=True)

    for step, batch in enumerate(loader):  # mark: load
        losses = train_step(model, optimizer, batch.cuda(non_blocking=True))
        if step == 1:
            nccl = ".".join(map(str, torch.cuda.nccl.version())) if args.nccl else None
            report(step_s=step_s, reserved_bytes=torch.cuda.memory_reserved(), nccl=nccl)
            began = time.monotonic()
        if step >= 1 and args.wait:
            queue_long_wait(args.wait)
        while step >= 1 and args.leak and len(kept) < 64 * (time.monotonic() - began) / LEAK_S:
            kept.append(take_memory(free_bytes / 64))
        if args.read_loss == "mean":
            loss = losses.mean()
            if args.nccl:
                dist.all_reduce(loss)
            loss.item()  # mark: item
        elif args.read_loss == "each":
            for index in range(reads):
                losses[index % len(losses)].item()  # mark: each


if __name__ == "__main__":
    main()
