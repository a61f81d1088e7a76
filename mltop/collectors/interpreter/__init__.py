"""Reads the stacks and variables of another CPython process from its memory. It never pauses it, nor runs its code."""
