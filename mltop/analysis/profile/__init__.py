"""Turns stack samples into a process's phases, ops and step time."""
