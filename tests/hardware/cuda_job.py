"""Keeps a GPU busy: `matmul` fills its tensor cores, and `spin` runs one thread. Prints its UUID once it runs."""

import sys

import torch


def main(kind):
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    step = {"matmul": lambda: matrix @ matrix, "spin": lambda: torch.cuda._sleep(10**8)}[kind]
    step()
    torch.cuda.synchronize()
    print(f"GPU-{torch.cuda.get_device_properties(0).uuid}", flush=True)
    while True:
        for _ in range(10):
            step()
        torch.cuda.synchronize()


if __name__ == "__main__":
    main(sys.argv[1])
