"""Reads native stacks as ATen ops, autograd nodes and waits."""
