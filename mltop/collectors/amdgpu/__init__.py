"""AMD GPUs from the kernel's own files, with no ROCm.

Two things are never touched: opening /dev/kfd would list mltop as a GPU process, and a read of `pcie_bw` sleeps for a
second.
"""
