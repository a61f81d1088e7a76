"""A loop on a make-believe device, so that backward runs on autograd's own thread, as it does on CUDA."""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
torch.set_num_threads(1)
WORK = torch.rand(2**24)
SUMS = torch.empty_like(WORK)


def on_device():
    return torch._C._acc.create_empty_tensor((1,), torch.float32)


def slow_kernel(*_):
    torch.cumsum(WORK, 0, out=SUMS)  # mark: kernel
    return on_device()


class Upload(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return on_device()

    @staticmethod
    def backward(ctx, gradient):
        return torch.ones(1)


kernels = torch.library.Library("aten", "IMPL")
kernels.impl("relu", lambda _: on_device(), "PrivateUse1")
kernels.impl("threshold_backward", slow_kernel, "PrivateUse1")
weight = torch.ones(1, requires_grad=True)


def step():
    Upload.apply(weight).relu().backward(on_device())  # mark: backward


step()
print("ready", flush=True)
while True:
    step()
