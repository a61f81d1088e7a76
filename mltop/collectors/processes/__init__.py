"""Processes, from /proc."""
