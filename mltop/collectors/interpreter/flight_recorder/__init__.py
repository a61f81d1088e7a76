"""Reads the latest collectives from the flight recorders in a PyTorch process."""
