"""Turns the entries of PyTorch's flight recorder into each process's groups, rates and last collectives."""
