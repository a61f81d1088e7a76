"""NVIDIA GPUs through NVML, which runs in a child process because a driver can hang or crash its caller.

The parent's side is `collector`, `process` and `xids`, none of which may import pynvml. `protocol` is
shared. The rest runs in the child, starting from `launch`.
"""
