"""A data-parallel training loop on a simulated GPU."""

import argparse
import time

import on_device
import torch
import torch.distributed as dist


class Samples(torch.utils.data.IterableDataset):
    def __init__(self, delay_s):
        self.delay_s = delay_s

    def __iter__(self):
        while True:
            time.sleep(self.delay_s)  # mark: load
            yield torch.ones(4, 8)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--waits-in", choices=["item", "copy", "queue"], default="item")
    parser.add_argument("--slow-loader", type=int, metavar="RANK")
    options = parser.parse_args()
    torch.set_num_threads(1)
    on_device.join_group()
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(Samples(0.3 * (options.slow_loader == dist.get_rank())), batch_size=None)
    on_device.attach()
    for step, batch in enumerate(loader):
        batch = batch.to("cpu", non_blocking=options.waits_in != "copy")  # mark: copy
        loss = model(batch).sum()
        loss.backward()
        dist.all_reduce(model[0].weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        if options.waits_in == "item":
            loss.item()  # mark: item
        if step == 2:
            print(flush=True)


if __name__ == "__main__":
    main()
