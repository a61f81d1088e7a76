"""Reports PyTorch's version and its first GPU, without running anything on it."""

import sys

import torch
from reporting import report

if not torch.cuda.is_available():
    sys.exit(f"PyTorch {torch.__version__} sees no GPU. Run the kit with a Python whose PyTorch does.")
gpu = torch.cuda.get_device_properties(0)
report(
    torch=torch.__version__, cuda=torch.version.cuda, gpu=gpu.name, uuid=f"GPU-{gpu.uuid}", unified=gpu.is_integrated
)
