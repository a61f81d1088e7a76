"""Adds up the snapshots of a run, in memory that does not grow with their number."""
