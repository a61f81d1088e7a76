"""Starts processes in the way that its argument names. Each prints its PID and what it truly is, then waits."""

import json
import multiprocessing
import os
import sys
import time

import torch
import torch.distributed as dist


def report(truth):
    os.write(1, json.dumps([os.getpid(), truth]).encode() + b"\n")


def pool_worker():
    report("pool")


def rank_main(rank, store):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2"}
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    batches = iter(torch.utils.data.DataLoader(range(8), num_workers=1, multiprocessing_context="fork"))
    next(batches)
    report(rank)
    time.sleep(600)


def deserted_rank_main(local_rank, port):
    """Sets its variables in code, as PyTorch's tutorial does. The first to start is rank 2, and rank 1 exits."""
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    dist.init_process_group("gloo", rank=(rank := (local_rank + 2) % 3), world_size=3)
    dist.barrier()
    report(rank)
    if rank != 1:
        dist.new_group([0, 1, 2])  # unlike gloo's collectives, and like NCCL's, this waits for a rank that has gone


def lightning_main():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            if self.global_step == 1:
                report(self.global_rank)
            time.sleep(0.05)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.zeros(20_000, 4), num_workers=1))


if __name__ == "__main__":
    way, store = sys.argv[1:]  # a file, or a port
    if way == "lightning":
        lightning_main()
    elif way == "deserted":
        torch.multiprocessing.spawn(deserted_rank_main, (store,), nprocs=3)
    else:
        with multiprocessing.get_context("fork").Pool(2, pool_worker):
            torch.multiprocessing.start_processes(rank_main, (store,), nprocs=2, start_method=way)
