"""The GPU kit: one file that tests mltop on a real GPU, offline. See docs/gpu-kit.md."""
