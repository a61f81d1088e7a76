"""The GPU kit: one file that tests mltop on a real GPU, offline. See docs/reference/gpu-kit.md."""
