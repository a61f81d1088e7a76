"""Readings into Snapshots. No I/O but loading the rules."""
