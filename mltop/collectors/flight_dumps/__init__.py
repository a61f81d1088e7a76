"""Reads the files that PyTorch's flight recorder writes at a timeout."""
